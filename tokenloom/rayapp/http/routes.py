"""The routes that run on a model."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request, Response

from tokenloom.rayapp.http import tokenizing, transcriptions
from tokenloom.rayapp.http.directory import Directory, Served
from tokenloom.rayapp.http.door import Door
from tokenloom.rayapp.http.embeddings import embed
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.native import NativeResponse
from tokenloom.rayapp.http.operations import add_operations, new_app
from tokenloom.rayapp.http.parsing import parse_call
from tokenloom.rayapp.http.replies import ChatReply, CompletionReply
from tokenloom.rayapp.http.responses import GenerationResponse, PromptListResponse, json_response
from tokenloom.rayapp.http.wire import JSON


def build_http_app(
    engine: EngineClient, door: Door | None = None, directory: Directory[Served] | None = None
) -> FastAPI:
    """Every route, for a replica with no gateway before it."""
    app = build_model_app(engine)
    add_operations(app, directory or Directory([engine]), door or Door(), lambda: engine.failure)
    return app


def build_model_app(engine: EngineClient) -> FastAPI:
    """A gateway passes on what `openapi.model_paths` lists."""
    app = new_app()

    async def generate(http: Request, chat: bool) -> Response:
        client_id = http.headers.get("x-request-id") or None
        call = parse_call(
            await http.body(), chat, engine.model_name, client_id, engine.intake.adapters
        )
        if call.prompts:
            return PromptListResponse(engine, call)
        return GenerationResponse(
            engine, call, (ChatReply if chat else CompletionReply)(call, engine)
        )

    async def embeddings(http: Request) -> Response:
        return await embed(engine, await http.body(), http.headers.get("x-request-id") or None)

    async def transcribe(http: Request) -> Response:
        return await transcriptions.transcribe(engine, await http.body(), http.headers)

    async def native(http: Request) -> Response:
        return NativeResponse(engine, await http.body(), http.headers)

    # Starlette's plain routes: FastAPI's own would look for parameters in each request.
    app.add_route("/v1/completions", partial(generate, chat=False), ["POST"])
    app.add_route("/v1/chat/completions", partial(generate, chat=True), ["POST"])
    app.add_route("/v1/embeddings", embeddings, ["POST"])
    app.add_route(transcriptions.ROUTE, transcribe, ["POST"])
    app.add_route("/generate", native, ["POST"])

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        threads, loop = engine.intake.media.reader.threads, asyncio.get_running_loop()
        reply = await loop.run_in_executor(threads, tokenizing.tokenize, engine, await http.body())
        return Response(reply, media_type=JSON)

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        reply = await asyncio.to_thread(tokenizing.detokenize, engine, await http.body())
        return Response(reply, media_type=JSON)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(await asyncio.to_thread(engine.tokenizer.description))

    return app
