"""Takes a request's preparation to the workers by Ray's own calls, which can carry code."""

import asyncio
from typing import Any

import ray

from tokenloom.engine.errors import RequestError
from tokenloom.engine.preparation import Courier, Preparation


class Deliveries:
    """Create it on the event loop, and deliver from any other thread."""

    def __init__(self, workers: list[Any]) -> None:
        self._workers, loop = workers, asyncio.get_running_loop()
        # By way of the loop: the garbage collector may be the caller, from inside Ray's own code.
        self._courier = Courier(lambda number: loop.call_soon_threadsafe(self._remove, number))

    def __call__(self, original: Preparation) -> int:
        number, preparation = self._courier.parcel(original)
        try:
            shared = ray.put(preparation)
            ray.get([worker.add_preparation.remote(number, shared) for worker in self._workers])
        except ray.exceptions.RayActorError:
            raise RequestError("engine_stopped", None, "a worker has stopped") from None
        except Exception as error:  # unpickling a callable runs its imports
            reason = ascii(getattr(error, "cause", error))[:300]
            field = "logits_processor" if preparation.callback else None
            raise RequestError(
                "invalid_value", field, f"the workers refused it: {reason}"
            ) from None
        self._courier.delivered(preparation)
        return number

    def _remove(self, number: int) -> None:
        for worker in self._workers:
            worker.remove_preparation.remote(number)
