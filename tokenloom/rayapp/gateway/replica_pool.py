"""A gateway's view of one model: its replicas, and the requests that wait for one to start."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tokenloom.engine.config import served_names
from tokenloom.engine.errors import CANCELLED, NO_WEIGHTS, RequestError
from tokenloom.engine.frontend.controls import CONTROL_CALLS, Reach
from tokenloom.engine.request import checked_id
from tokenloom.engine.tenants import TENANT, scoped_id, scoped_salt
from tokenloom.rayapp.cluster.ray_internals import by_reference
from tokenloom.rayapp.cluster.registry import AdapterNames, Registry, ReplicaInfo
from tokenloom.rayapp.cluster.replica_set import ReplicaSet
from tokenloom.rayapp.config import DeploymentConfig
from tokenloom.rayapp.gateway.router import ReplicaLoad, Router

logger = logging.getLogger("ray.serve")
_POLL_SECONDS = 1.0
_ASSUMED_BATCH_SIZE = 256  # The real default is unknown until a replica runs.
_MAX_LOSSES = 4


class Losses:
    """The replicas that have stopped while they had one request.

    The request may be what stops them, so it gets only one more try from any point of its output.
    """

    def __init__(self) -> None:
        self._progress: list[int] = []
        self._hosts = set[str | None]()
        self.latest = 0.0  # on the monotonic clock

    def __len__(self) -> int:
        return len(self._progress)

    def add(self, replica: ReplicaLoad, error: RequestError, progress: int = 0) -> None:
        """Count a loss, or raise if no other replica should get the request."""
        replica.accepting = False  # until its next report
        stopped = error.code != NO_WEIGHTS  # Otherwise it has refused the request, at no charge.
        if progress in self._progress or len(self) + 1 == _MAX_LOSSES:
            message = f"{error.message}; this request has lost {len(self) + 1} replicas, and ends"
            raise RequestError(error.code, None, message if stopped else error.message)
        self._progress.append(progress)
        self._hosts.add(urlsplit(replica.info.url).hostname)
        self.latest = time.monotonic()
        if stopped and (tenant := TENANT.get()):
            TENANT.set(replace(tenant, prepaid=True))

    def is_near(self, replica: ReplicaLoad) -> bool:
        """Return whether a replica is on the node of one that was lost."""
        return urlsplit(replica.info.url).hostname in self._hosts


def _scoped(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tenant's request with the id and the salt that its replica will give it."""
    request_id, salt = fields.get("request_id"), fields.get("cache_salt")
    return {
        **fields,
        "request_id": scoped_id(request_id) if isinstance(request_id, str) else None,
        "cache_salt": scoped_salt(salt if isinstance(salt, str) else None),
    }


class ReplicaPool:
    """Tracks a model's replicas for the router, and has Serve start one if there is none."""

    def __init__(self, model: DeploymentConfig, handle: DeploymentHandle[Any]) -> None:
        config = model.config
        self.model_name, *self.aliases = served_names(config)
        self.max_model_len = config.max_model_len  # Replicas tell the real one, and it is kept.
        self.handle = by_reference(handle)
        registry = Registry.of(handle.app_name, model.deployment)
        self.replica_set = ReplicaSet.of(handle.app_name, model)
        self._adapters = AdapterNames(model, registry)
        self.router = Router(by_prefix=model.router == "prefix")
        queued, batch = config.max_queued, config.max_batch_size or _ASSUMED_BATCH_SIZE
        self._max_waiting = None if queued is None else batch + queued
        self.wake_timeout = model.wake_timeout
        # Whether the gateway is stopping. A request that loses its replica then waits for no other.
        self.is_closing: Callable[[], bool] = lambda: False
        # The requests that wait for a replica, each with its `request_id` if it has one.
        self._waiting: dict[asyncio.Future[None], str | None] = {}
        self.outage: RequestError | None = None  # Why the model cannot be served, if so.
        self._waking: asyncio.Task[None] | None = None
        self._polls: dict[str, asyncio.Task[None]] = {}
        self._refreshing = asyncio.create_task(self._refresh_forever())

    async def control(self, name: str, /, **arguments: Any) -> Any:
        """Run a control call on the model. Calls that need no replica do not wake one."""
        if name == "cancel" and self._cancel_waiting(checked_id(arguments["request_id"])):
            return True
        if name == "list_loras":
            return await self._adapters.read()
        if CONTROL_CALLS[name].reach is not Reach.ONE:
            answer = await self.replica_set.call(name, arguments)
            if name == "stats":
                answer["waiting"] += len(self._waiting)
            return answer
        with self.translate_errors():
            return await self.handle.options(method_name=name).remote(**arguments)

    @asynccontextmanager
    async def lease(
        self,
        fields: Mapping[str, Any],
        arrival: float,
        exclude: Collection[ReplicaLoad] = (),
        losses: Losses | None = None,
    ) -> AsyncIterator[ReplicaLoad]:
        """Choose a replica for a request, after waiting for one if there is none.

        A replica in `exclude` is chosen only if no other accepts requests. So is one on a node
        where the request has had `losses`, since the whole node may be going.
        """
        fields = _scoped(fields) if TENANT.get() else fields
        while not (candidates := self.router.candidates(exclude) or self.router.candidates()):
            if losses and self.is_closing():
                raise self.stopped_error()
            await self._wait(fields, arrival, losses.latest if losses else arrival)
        if losses:
            candidates = [one for one in candidates if not losses.is_near(one)] or candidates
        with self.router.lease(fields, candidates) as replica:
            yield replica

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn the errors that Ray raises from a handle call into `RequestError`s."""
        try:
            yield
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, RequestError) else error) from None
        except RayActorError:
            raise self.stopped_error() from None
        except RayServeException:
            message = f"the model {self.model_name!r} cannot start: `serve status` says why"
            raise RequestError("engine_stopped", None, message) from None

    def stopped_error(self) -> RequestError:
        """Return the error for a request whose replica died."""
        return RequestError("engine_stopped", None, f"a replica of {self.model_name!r} has stopped")

    async def _wait(self, fields: Mapping[str, Any], arrival: float, since: float) -> None:
        """Wait until a replica accepts requests, or raise on a timeout or a full queue.

        The request's `timeout` counts from its `arrival`, and `wake_timeout` from `since`.
        """
        if self._max_waiting is not None and len(self._waiting) >= self._max_waiting:
            message = f"{len(self._waiting)} requests are waiting for the model; try again later"
            raise RequestError("overloaded", None, message)
        timeout: Any = fields.get("timeout")
        has_timeout = (
            type(timeout) in (int, float) and 0 < timeout < since - arrival + self.wake_timeout
        )
        seconds, since = (timeout, arrival) if has_timeout else (self.wake_timeout, since)
        waiting_id = fields.get("request_id")
        woken = asyncio.get_running_loop().create_future()
        self._waiting[woken] = waiting_id if isinstance(waiting_id, str) else None
        self._waking = self._waking or asyncio.create_task(self._wake())
        try:
            await asyncio.wait_for(woken, since + seconds - time.monotonic())
        except TimeoutError:
            message = f"no replica of {self.model_name!r} had started after {seconds:g} s"
            code, field = ("timeout", "timeout") if has_timeout else ("engine_stopped", None)
            raise RequestError(code, field, message) from None
        finally:
            del self._waiting[woken]
            if not self._waiting and self._waking:
                self._waking.cancel()
                self._waking = None

    async def _wake(self) -> None:
        """Keep a handle call pending, which is what makes Serve start a replica."""
        try:
            while True:
                call = self.handle.wake.remote()
                try:
                    with self.translate_errors(), suppress(RayActorError):
                        await call
                except asyncio.CancelledError:
                    call.cancel()
                    raise
                await self._refresh()
                await asyncio.sleep(_POLL_SECONDS / 4)
        except Exception as error:
            self._waking = None
            self._release(list(self._waiting), error)

    def _cancel_waiting(self, request_id: str) -> bool:
        found = [woken for woken, waiting_id in self._waiting.items() if waiting_id == request_id]
        self._release(found, RequestError(*CANCELLED))
        return bool(found)

    def _release(self, waiting: list[asyncio.Future[None]], error: Exception | None) -> None:
        """Wake the waiting requests, or fail them if there is an `error`."""
        for woken in waiting:
            if not woken.done():
                woken.set_exception(error) if error else woken.set_result(None)

    async def _refresh_forever(self) -> None:
        while True:
            try:
                await self._refresh()
                served = self.router.candidates()
                self.outage = None if served else await self.replica_set.members.outage()
            except Exception:  # Requests keep going to the replicas that are known.
                logger.exception("the replicas of %a could not be listed", self.model_name)
            await asyncio.sleep(_POLL_SECONDS)

    async def _refresh(self) -> None:
        """List the replicas, and poll each in its own task, so that a stuck one delays no other."""
        replicas = await self.replica_set.members.all()
        lengths = (info.max_model_len for info in replicas if info.max_model_len)
        self.max_model_len = min(lengths, default=self.max_model_len)
        self.router.keep_only([info.id for info in replicas])
        for info in replicas:
            if info.id not in self._polls:
                self._polls[info.id] = asyncio.create_task(self._poll(info))

    async def _poll(self, info: ReplicaInfo) -> None:
        try:
            load = await self.replica_set.load(info)
        finally:
            del self._polls[info.id]
        self.router.report(info, load)
        if load is not None:
            self._release(list(self._waiting), None)
