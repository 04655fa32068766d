"""The methods of a Serve handle, which are the same on a replica and on a gateway."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import ray

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.controls import CONTROL_CALLS
from tokenloom.engine.messages import Floats
from tokenloom.engine.request import Request, RequestLike, python_request
from tokenloom.engine.results import Output, Result
from tokenloom.engine.tenants import TENANT
from tokenloom.rayapp.cluster.rpc import bad_arguments
from tokenloom.rayapp.http.directory import Directory, Model
from tokenloom.rayapp.tenants.settings import Tenants

Deployment = TypeVar("Deployment", bound=type)
_REFERENCE = "draft_logits_ref"
_FETCH_SECONDS = 60


@asynccontextmanager
async def as_tenant(tenants: Tenants, fields: dict[str, Any]) -> AsyncIterator[None]:
    """Run a handle call as the `tenant` that it names, or as none.

    A handle needs Ray's own token, so its caller is trusted, and shows no key.
    """
    if forwarded := fields.pop("_tenant", None):  # A gateway has counted the request as open.
        TENANT.set(forwarded)
        yield
        return
    TENANT.set(tenant := tenants.named(fields.pop("tenant", None)))
    async with tenants.quotas.opened(tenant):
        yield


async def addressed(
    directory: Directory[Model], given: RequestLike | None, fields: dict[str, Any]
) -> tuple[Model, Request]:
    """Return the model that a call of `generate` or `stream` names, and the call's request."""
    name = fields.pop("model", None)
    if isinstance(given, Mapping) and "model" in given:
        given = dict(given)
        name = given.pop("model") or name
    model, adapter = await directory.route(name)
    request = python_request(given, {"lora": adapter} | fields if adapter else fields)
    if adapter and request.lora != adapter:
        raise RequestError("conflict", "lora", "model and lora name different adapters")
    return model, request


class PoolingMethods:
    """The calls of a pooling model. They are `LLM`'s, and also take `model` and `tenant`."""

    tenants: Tenants

    async def embed(self, texts: Any, /, **options: Any) -> Floats:
        return await self._call("embed", (texts,), options)

    async def score(self, query: Any, documents: Any, /, **options: Any) -> Floats:
        return await self._call("score", (query, documents), options)

    async def classify(self, texts: Any, /, **options: Any) -> Floats:
        return await self._call("classify", (texts,), options)

    async def _call(self, name: str, texts: tuple[Any, ...], options: dict[str, Any]) -> Floats:
        async with as_tenant(self.tenants, options):
            return await self._pool(name, texts, options)

    async def _pool(self, name: str, texts: tuple[Any, ...], options: dict[str, Any]) -> Floats:
        """Make the call with this name on the model that `options` names."""
        raise NotImplementedError


def with_control_calls(deployment: Deployment) -> Deployment:
    """Give a deployment class a method for each control call, which goes to its `directory`."""
    for name in CONTROL_CALLS:
        setattr(deployment, name, _method(name))
    return deployment


def _method(name: str) -> Callable[..., Any]:
    async def method(self: Any, /, *arguments: Any, model: Any = None, **keywords: Any) -> Any:
        try:
            bound = inspect.signature(CONTROL_CALLS[name].method).bind(self, *arguments, **keywords)
        except TypeError as error:
            raise bad_arguments(name, error) from None
        try:
            return await self.directory.control(name, model, dict([*bound.arguments.items()][1:]))
        except RequestError as error:
            if name == "cancel" and error.field == "request_id":  # No request could have that id.
                return False
            raise

    method.__name__ = name
    return method


class FastLogits:
    """Passes one call's draft logits as Ray object references, so that they bypass the caller."""

    def __init__(self, request: Request) -> None:
        names = [request.returns] if isinstance(request.returns, str) else request.returns
        listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        self._request, self._returns = request, list(names) if listed else []

    async def request(self) -> Request:
        """Return the request for the engine, with any reference to draft logits fetched."""
        request = self._request
        if _REFERENCE in self._returns:
            returns = ["all_probs" if name == _REFERENCE else name for name in self._returns]
            request = replace(request, returns=returns)
        if not isinstance(reference := request.draft_logits, ray.ObjectRef):
            return request
        try:
            logits = await asyncio.wait_for(reference, _FETCH_SECONDS)
        except (ray.exceptions.RayError, TimeoutError) as error:
            message = f"cannot fetch draft_logits; has its replica gone? ({type(error).__name__})"
            raise RequestError("invalid_value", "draft_logits", message) from None
        return replace(request, draft_logits=logits)

    async def result(self, result: Result) -> Result:
        """Return the result for the caller, with references to its logits if it asked for them."""
        if _REFERENCE not in self._returns:
            return result
        outputs = await asyncio.to_thread(lambda: list(map(self._with_reference, result.outputs)))
        return replace(result, outputs=outputs)

    def _with_reference(self, output: Output) -> Output:
        if output.all_probs is None:
            return output
        with np.errstate(divide="ignore"):
            reference = ray.put(np.log(output.all_probs))
        probabilities = output.all_probs if "all_probs" in self._returns else None
        return replace(output, draft_logits_ref=reference, all_probs=probabilities)
