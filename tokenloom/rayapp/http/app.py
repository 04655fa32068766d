"""Builds the ASGI apps from the protocols' tables of routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tokenloom.engine.errors import RequestError, quoted
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.rayapp.config import HttpConfig
from tokenloom.rayapp.http import admin, native, openapi, scoring
from tokenloom.rayapp.http.anthropic import routes as messages
from tokenloom.rayapp.http.directory import Directory, ServedModel
from tokenloom.rayapp.http.errors import OPENAI_ERRORS, ErrorFormat
from tokenloom.rayapp.http.middleware import Guard, route_path
from tokenloom.rayapp.http.openai import completions, embeddings, models, transcriptions
from tokenloom.rayapp.http.openai.responses import routes as responses
from tokenloom.rayapp.http.routing import ModelRoutes, Route, Server

# Every module that declares routes. Paths are matched in this order, so the busiest come first.
ROUTE_MODULES = (
    completions, responses, messages, embeddings, scoring, transcriptions, native, models, admin,
    openapi,
)  # fmt: skip


def model_routes() -> list[Route[AsyncLLM]]:
    """Return the routes that run on a model's replica."""
    tables = (module.routes for module in ROUTE_MODULES)
    return [route for table in tables if isinstance(table, ModelRoutes) for route in table]


def server_routes() -> list[Route[Server]]:
    """Return the routes that a gateway, or a replica without one, answers for the whole server."""
    tables = (*(module.routes for module in ROUTE_MODULES), admin.control_routes())
    return [route for table in tables if not isinstance(table, ModelRoutes) for route in table]


def build_http_app(
    engine: AsyncLLM,
    http_config: HttpConfig | None = None,
    directory: Directory[ServedModel] | None = None,
) -> FastAPI:
    """Build the app with every route, for a replica that has no gateway in front of it."""
    app, directory = build_model_app(engine), directory or Directory([engine])
    add_server_routes(app, directory, http_config or HttpConfig(), lambda: engine.failure)
    return app


def build_model_app(engine: AsyncLLM) -> FastAPI:
    """Build the app with only the model's routes, to which a gateway forwards requests."""
    app = new_app()
    for route in model_routes():
        add_route(app, route, partial(route.handler, engine))
    return app


def add_server_routes(
    app: FastAPI,
    directory: Directory[ServedModel],
    http_config: HttpConfig,
    failure: Callable[[], RequestError | None],
) -> None:
    """Add the server's own routes, and put the middleware in front of all of the app's routes."""
    add_middleware(app, http_config)
    own = server_routes()
    server = Server(directory, failure, [*model_routes(), *own])
    for route in own:
        add_route(app, route, partial(route.handler, server))


def add_middleware(app: FastAPI, http_config: HttpConfig) -> None:
    """Put `Guard` in front of an app's routes and, if origins are allowed, CORS in front of that.

    In that order, a browser's preflight needs no key, and a page can read why it was refused.
    """
    app.add_middleware(Guard, http_config, _errors_at)
    if http_config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=http_config.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("retry-after",),
        )


def add_route(
    app: FastAPI, route: Route[Any], endpoint: Callable[[Request], Awaitable[Response]]
) -> None:
    """Add a plain Starlette route. FastAPI's own would look for parameters in every request."""
    added = routing.Route(route.path, endpoint, include_in_schema=route.documented)
    added.methods = {route.method}  # The constructor would add HEAD to a GET.
    app.router.routes.append(added)


def new_app() -> FastAPI:
    """Return an app with no routes, which sends errors in the form of each path's protocol."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(RequestError)
    async def refuse(http: Request, error: RequestError) -> Response:
        return _errors_at(route_path(http.scope)).response(error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http.method} {quoted(http.url.path)}"
        refusal = RequestError("unknown_route", None, message)
        return _errors_at(route_path(http.scope)).response(refusal, error.status_code)

    return app


def _errors_at(path: str) -> ErrorFormat:
    """Return the form of errors for a route's path, or for any path under it."""
    found = (route.errors for route in model_routes() if f"{path}/".startswith(f"{route.path}/"))
    return next(found, OPENAI_ERRORS)
