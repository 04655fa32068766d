"""The control calls as methods of a deployment, which is how a handle finds them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tokenloom.engine.errors import RequestError
from tokenloom.rayapp.http.admin import METHODS

Deployment = TypeVar("Deployment", bound=type)


def with_control_calls(deployment: Deployment) -> Deployment:
    """Each goes to its `directory`, with all arguments by name."""
    for name in METHODS:
        setattr(deployment, name, _method(name))
    return deployment


def _method(name: str) -> Callable[..., Any]:
    async def method(self: Any, /, *arguments: Any, model: Any = None, **keywords: Any) -> Any:
        try:
            bound = inspect.signature(METHODS[name]).bind(self, *arguments, **keywords)
        except TypeError as error:
            reason = ascii(str(error))[1:-1][:200]
            raise RequestError("invalid_value", None, f"{name}: {reason}") from None
        try:
            return await self.directory.control(name, model, dict([*bound.arguments.items()][1:]))
        except RequestError as error:
            if name == "cancel" and error.field == "request_id":  # no request could have that id
                return False
            raise

    method.__name__ = name
    return method
