"""All that the HTTP app needs of an engine."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from tokenloom.engine.errors import RequestError
from tokenloom.engine.request import Request
from tokenloom.engine.results import Result


class EngineClient(Protocol):
    @property
    def model_name(self) -> str: ...

    @property
    def failure(self) -> RequestError | None:
        """Why the engine no longer serves."""

    @property
    def token_bytes(self) -> Callable[[int], bytes]: ...

    def run(
        self, request: Request, streamed: bool
    ) -> AbstractAsyncContextManager[AsyncIterator[Result]]:
        """Entering admits the request or raises, and leaving ends it.

        The results are deltas if streamed, and otherwise one whole result.
        """

    async def stats(self) -> dict[str, Any]: ...
