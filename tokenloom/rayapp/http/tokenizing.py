"""`/tokenize` and `/detokenize`, in vLLM's shapes. Both take long enough to belong on a thread."""

from tokenloom.engine.request import as_request
from tokenloom.engine.text.json_value import checked_object
from tokenloom.engine.validation import boolean
from tokenloom.rayapp.http.bulk import json_in_slices
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import check_model, required
from tokenloom.rayapp.http.wire import Json, from_json, to_json

# The fields of a request that decide its prompt's text.
PROMPT_FIELDS = (
    "prompt", "messages", "add_special_tokens", "add_generation_prompt", "continue_final_message",
    "chat_template_kwargs", "tools", "tool_choice", "media",
)  # fmt: skip


def tokenize(engine: EngineClient, raw: bytes) -> bytes:
    body = _body(engine, raw, (*PROMPT_FIELDS, "return_token_strs"))
    spelled = boolean("return_token_strs", body.pop("return_token_strs", False))
    tokens = engine.intake.media.tokenize(as_request(body, {}))
    return json_in_slices(
        {
            "count": len(tokens),
            "max_model_len": engine.intake.info.max_model_len,
            "tokens": tokens,
            "token_strs": engine.tokenizer.spellings(tokens) if spelled else None,
        }
    )


def detokenize(engine: EngineClient, raw: bytes) -> str:
    tokens = required(_body(engine, raw, ("tokens",)), "tokens")
    return to_json({"prompt": engine.intake.prompts.detokenize(tokens)})


def _body(engine: EngineClient, raw: bytes, fields: tuple[str, ...]) -> Json:
    body = from_json(raw)
    check_model(body, engine.model_name, engine.intake.adapters)
    body.pop("lora", None)  # an adapter has its model's tokenizer
    return checked_object("body", body, fields)
