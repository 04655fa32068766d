"""The HTTP routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException

from tokenloom.engine.errors import RequestError, quoted
from tokenloom.rayapp.http import admin, tokenizing
from tokenloom.rayapp.http.access import check_access
from tokenloom.rayapp.http.embeddings import embed
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.native import NativeResponse
from tokenloom.rayapp.http.openapi import openapi_document
from tokenloom.rayapp.http.parsing import parse_call
from tokenloom.rayapp.http.replies import ChatReply, CompletionReply
from tokenloom.rayapp.http.responses import (
    GenerationResponse,
    PromptListResponse,
    error_response,
    json_response,
)
from tokenloom.rayapp.http.transcriptions import TranscriptionResponse
from tokenloom.rayapp.http.wire import JSON
from tokenloom.rayapp.metrics import TEXT_FORMAT, prometheus_text

MAX_BODY_BYTES = 32 << 20


def build_http_app(engine: EngineClient, admin_digest: bytes | None = None) -> FastAPI:
    # The engine validates the bodies, so FastAPI's own document would say nothing of them.
    app = FastAPI(openapi_url=None)
    model = {
        "id": engine.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenloom",
    }

    def adapted(name: str) -> dict[str, object]:
        return model | {"id": name, "parent": engine.model_name}

    async def generate(http: Request, chat: bool) -> Response:
        client_id = http.headers.get("x-request-id") or None
        call = parse_call(
            await _body(http), chat, engine.model_name, client_id, engine.intake.adapters
        )
        if call.prompts:
            return PromptListResponse(engine, call)
        return GenerationResponse(
            engine, call, (ChatReply if chat else CompletionReply)(call, engine)
        )

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await generate(http, chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, chat=True)

    @app.post("/v1/embeddings")
    async def embeddings(http: Request) -> Response:
        return await embed(engine, await _body(http), http.headers.get("x-request-id") or None)

    @app.post("/v1/audio/transcriptions")
    async def transcriptions(http: Request) -> Response:
        return TranscriptionResponse(engine, await _body(http), http.headers)

    @app.post("/generate")
    async def native(http: Request) -> Response:
        return NativeResponse(engine, await _body(http), http.headers)

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        threads, run = (
            engine.intake.media.reader.threads,
            asyncio.get_running_loop().run_in_executor,
        )
        reply = await run(threads, tokenizing.tokenize, engine, await _body(http))
        return Response(reply, media_type=JSON)

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        reply = await asyncio.to_thread(tokenizing.detokenize, engine, await _body(http))
        return Response(reply, media_type=JSON)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(await asyncio.to_thread(engine.tokenizer.description))

    @app.get("/v1/models")
    async def models() -> Response:
        names = await asyncio.to_thread(engine.intake.adapters.names)
        return json_response({"object": "list", "data": [model, *map(adapted, names)]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name in engine.intake.adapters:
            return json_response(adapted(name))
        if name != engine.model_name:
            raise RequestError("model_not_found", "model", f"no model is named {quoted(name)}")
        return json_response(model)

    @app.get("/health")
    async def health() -> Response:
        return error_response(engine.failure) if engine.failure else json_response({"status": "ok"})

    @app.get("/stats")
    async def stats() -> Response:
        return json_response(await engine.stats())

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_text(await engine.stats(), engine.model_name)
        return Response(text, media_type=TEXT_FORMAT)

    def add_call(name: str) -> None:
        @app.api_route(f"/admin/{name}", methods=["POST"] + ["GET"] * (name in admin.READ_ONLY))
        async def call(http: Request) -> Response:
            check_access(http.headers, admin_digest)
            return await admin.answer(engine, name, http, await _body(http))

    for name in admin.METHODS:
        add_call(name)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        # Relative, so that the page's requests keep a route prefix.
        return json_response(openapi_document() | {"servers": [{"url": "."}]})

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="tokenloom")

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http.method} {quoted(http.url.path)}"
        return error_response(RequestError("unknown_route", None, message), error.status_code)

    return app


async def _body(http: Request) -> bytes:
    parts, size = [], 0
    async for part in http.stream():
        size += len(part)
        if size > MAX_BODY_BYTES:
            message = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
            raise RequestError("body_too_large", None, message)
        parts.append(part)
    return b"".join(parts)
