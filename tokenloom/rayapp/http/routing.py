"""How an HTTP route is declared.

Each protocol's module has a `routes` table, and decorates its handlers with it:

    routes = ModelRoutes()

    @routes.post("/detokenize", DetokenizeRequest, Text, example={"tokens": [40, 41]})
    async def detokenize(engine: AsyncLLM, http: HttpRequest) -> Response:
        '''Turn token ids into text.'''

A replica's app, what a gateway forwards, and the OpenAPI document are all built from those tables.
The first line of a handler's docstring is its summary in the document.
"""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.request import Request
from tokenloom.engine.validation import json_schema
from tokenloom.rayapp.http.directory import Directory, ServedModel
from tokenloom.rayapp.http.errors import OPENAI_ERRORS, ErrorFormat
from tokenloom.rayapp.http.serialization import JSON, Json
from tokenloom.rayapp.observability.answers import AnswerCounts

Context = TypeVar("Context")
Handler: TypeAlias = Callable[[Context, HttpRequest], Awaitable[Response]]


class Shape(Struct, forbid_unknown_fields=True):
    """The base of the types that describe JSON objects in the OpenAPI document.

    They are never instantiated: handlers read and write plain dicts, which is faster for a stream.
    """


class Body(Shape):
    """The base of request bodies. A null in a body means that the field is left out."""

    # The fields of the engine's `Request` that the body takes besides its own.
    request_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def field_names(cls) -> tuple[str, ...]:
        """Return the names of all fields that the body may have."""
        return (*cls.__struct_fields__, *cls.request_fields)


class ModelChoice(Body):
    """Parameters that only choose among the server's models."""

    model: str | None = None


def described_as(annotation: Any) -> Meta:
    """Describe a field by a type that msgspec does not take, such as a union of two list types."""
    return Meta(extra_json_schema=json_schema(annotation))


# The types of fields that several protocols' bodies have.
Prompts = Annotated[Any, described_as(str | list[int] | list[str | list[int]])]
NoEffect = Annotated[Any, Meta(description="Has no effect.")]


@dataclass(frozen=True)
class Route(Generic[Context]):
    """One method of one path, with its handler and the types of what it takes and returns."""

    method: str
    path: str
    handler: Handler[Context]
    responses: Mapping[str, Any]  # the response's type, by media type
    body: type[Body] | None = None  # A GET takes its fields in the URL.
    accepts: Sequence[str] = (JSON,)  # the body's media types
    example: Json | None = None
    summary: str | None = None  # in place of the handler's docstring
    documented: bool = True
    errors: ErrorFormat = OPENAI_ERRORS
    # A gateway routes by the prompt. It calls this if the body has it in fields of its own.
    translate: Callable[[Json], Request] | None = None


class Routes(list[Route[Context]]):
    """A table of routes, which its decorators fill.

    A `response` is the type of a JSON response, or a dict of types by media type. `options` are
    other fields of `Route`.
    """

    def get(
        self, path: str, response: Any, query: type[Body] | None = None, **options: Any
    ) -> Callable[[Handler[Context]], Handler[Context]]:
        """Declare the decorated function as the handler of a GET."""
        return self._adding("GET", path, query, response, options)

    def post(
        self, path: str, body: type[Body], response: Any, **options: Any
    ) -> Callable[[Handler[Context]], Handler[Context]]:
        """Declare the decorated function as the handler of a POST."""
        return self._adding("POST", path, body, response, options)

    def _adding(
        self, method: str, path: str, body: type[Body] | None, response: Any, options: Json
    ) -> Callable[[Handler[Context]], Handler[Context]]:
        responses = response if isinstance(response, dict) else {JSON: response}

        def add(handler: Handler[Context]) -> Handler[Context]:
            self.append(Route(method, path, handler, responses, body, **options))
            return handler

        return add


@dataclass(frozen=True)
class Server:
    """What the handlers of `ServerRoutes` are given."""

    directory: Directory[ServedModel]
    failure: Callable[[], RequestError | None]  # tells why the server no longer works
    routes: Sequence[Route[Any]]  # every route, those of the models too
    answers: AnswerCounts
    started: int = field(default_factory=lambda: int(time.time()))


class ModelRoutes(Routes[AsyncLLM]):
    """Routes that need a model's engine. A gateway forwards them to a replica, and may wake one."""


class ServerRoutes(Routes[Server]):
    """Routes about the server as a whole. A gateway answers them itself."""
