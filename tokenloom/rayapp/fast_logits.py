"""A draft's logits by object reference, so that they reach the target without the caller."""

import asyncio
from dataclasses import replace

import numpy as np
import ray

from tokenloom.engine.errors import RequestError
from tokenloom.engine.request import Request
from tokenloom.engine.results import Output, Result

_REFERENCE = "draft_logits_ref"
_FETCH_SECONDS = 60


class FastLogits:
    """Of one handle call."""

    def __init__(self, request: Request) -> None:
        names = [request.returns] if isinstance(request.returns, str) else request.returns
        listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        self._request, self._returns = request, list(names) if listed else []

    async def request(self) -> Request:
        """As the engine takes it."""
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
        if _REFERENCE not in self._returns:
            return result
        outputs = await asyncio.to_thread(lambda: list(map(self._shared, result.outputs)))
        return replace(result, outputs=outputs)

    def _shared(self, output: Output) -> Output:
        if output.all_probs is None:
            return output
        with np.errstate(divide="ignore"):
            reference = ray.put(np.log(output.all_probs))
        probabilities = output.all_probs if "all_probs" in self._returns else None
        return replace(output, draft_logits_ref=reference, all_probs=probabilities)
