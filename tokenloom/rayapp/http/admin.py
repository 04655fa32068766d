"""`/admin/NAME`: the engine's calls other than generation, each with a JSON body and answer."""

from tokenloom.engine.text.json_value import checked_object
from tokenloom.engine.validation import checked_id
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import check_model, required
from tokenloom.rayapp.http.wire import from_json


async def release_cache(engine: EngineClient, raw: bytes) -> bool:
    body = from_json(raw)
    check_model(body, engine.model_name)
    request_id = required(checked_object("body", body, ("request_id",)), "request_id")
    return bool(await engine.ask("release_cache", checked_id(request_id)))
