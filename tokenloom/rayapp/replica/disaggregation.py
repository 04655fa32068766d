"""Disaggregated prefill: a prefill replica computes a prompt, and a decode replica fetches its KV.

`Importer` is the decode replica's side, and `export` the prefill replica's. Only block numbers pass
through here: the workers copy the KV between themselves. Whatever goes wrong, the decode replica
computes the prompt itself.
"""

import asyncio
import contextvars
import logging
import secrets
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.frontend.input_processor import ProcessedRequest
from tokenloom.engine.frontend.output_processor import Listener, RequestState
from tokenloom.engine.messages import KVTransferRole, WorkerInfo
from tokenloom.engine.multimodal.inputs import MediaPayload
from tokenloom.engine.request import PER_TOKEN, PROMPT_TEXT, SHAPES_KV, Request, fields_with
from tokenloom.engine.tenants import Tenant
from tokenloom.rayapp.cluster.changes import Changes
from tokenloom.rayapp.cluster.ray_internals import by_reference
from tokenloom.rayapp.cluster.registry import Registry, ReplicaInfo, ReplicaRegistry
from tokenloom.rayapp.cluster.replica_set import ReplicaSet
from tokenloom.rayapp.config import DeploymentConfig
from tokenloom.rayapp.replica.actor_manager import ActorManager

logger = logging.getLogger("ray.serve")
_POLL_SECONDS = 1.0
_BEYOND_ITS_LIMITS = ("context_length_exceeded", "kv_cache_exceeded")
# The prefill replica gets these fields as they are, and those for each token without the last.
_COPIED_FIELDS = (*fields_with(SHAPES_KV, without=PROMPT_TEXT | PER_TOKEN), "priority")
_PER_TOKEN_FIELDS = fields_with(PER_TOKEN)


@dataclass(frozen=True)
class Export:
    """Where the KV of a prompt that a prefill replica has computed can be read."""

    replica: ReplicaInfo  # Calling its `end_export` with `key` frees the blocks.
    key: int
    workers: list[Any]
    tp: int
    tables: list[list[int]]  # the block table of each cache group
    state_pages: list[int]  # They hold the recurrent state, if the model has one.
    weights_version: int
    adapter: bytes | None  # the digest of the LoRA adapter that it used


class Importer:
    """Starts a decode replica's requests, and gets their prompts' KV from a prefill replica."""

    def __init__(
        self, engine: AsyncLLM, actors: ActorManager, changes: Changes, config: DeploymentConfig,
        prefill: DeploymentHandle[Any], prefill_replicas: ReplicaSet,
    ) -> None:  # fmt: skip
        self._engine, self._actors, self._changes, self._config = engine, actors, changes, config
        self._prefill, self._prefill_replicas = by_reference(prefill), prefill_replicas
        self._available = False
        self._waking: asyncio.Task[None] | None = None
        self._imports: dict[RequestState, asyncio.Event] = {}  # Setting an event aborts its import.
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        """Check whether a prefill replica is available, and keep checking in the background."""
        await self.refresh()
        self._spawn(self._keep_refreshing())

    async def refresh(self) -> None:
        """Refresh whether a prefill replica is available. If none is, abort the imports."""
        self._available = await self._prefill_replicas.any_accepting()
        for aborted in () if self._available else self._imports.values():
            aborted.set()

    def start(self, requests: list[ProcessedRequest], listener: Listener) -> list[RequestState]:
        """Do as `EngineClient.start` does, and begin an import for each prompt that suits one."""

        def on_update(state: RequestState) -> None:
            if state.done and state in self._imports:
                self._imports[state].set()
            listener(state)

        for processed in filter(self._can_import, requests):
            if self._available:
                processed.engine_request.kv_transfer = KVTransferRole.IMPORT.value
            elif self._waking is None or self._waking.done():
                self._waking = self._spawn(self._wake())
        states = self._engine.client.start(requests, on_update)
        for state in states:
            if state.processed.engine_request.kv_transfer:
                self._imports[state] = asyncio.Event()
                self._spawn(self._import(state))
        return states

    def _can_import(self, processed: ProcessedRequest) -> bool:
        """Return whether a prefill replica can compute this request's prompt."""
        engine_request, request = processed.engine_request, processed.request
        sampling = engine_request.sampling
        if sampling.scoring or sampling.beams or engine_request.scores_only or request.warmup:
            return False
        # Only this replica has a request's media, or an adapter that came as tensors.
        has_media = processed.payload and processed.payload.get(MediaPayload)
        named_adapter = isinstance(request.lora or "", str)
        long_enough = len(engine_request.prompt) - processed.start >= self._config.min_prompt_tokens
        return not has_media and named_adapter and long_enough

    async def _import(self, state: RequestState) -> None:
        processed, fetched, refusal = state.processed, None, None
        try:
            blocks = await self._engine.ask("reserve_import", processed.engine_request.key)
            if blocks and (export := await self._prefill_prompt(processed, self._imports[state])):
                fetched = await self._fetch(export, blocks, processed)
        except Exception as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, RequestError) and cause.code in _BEYOND_ITS_LIMITS:
                refusal = cause.code, f"the prefill deployment refuses it: {cause.message}"
            else:
                logger.warning("a prompt is computed here, since prefill failed: %.300a", cause)
        del self._imports[state]
        with suppress(RequestError):
            await self._engine.ask("end_import", processed.engine_request.key, fetched, refusal)

    async def _prefill_prompt(
        self, processed: ProcessedRequest, aborted: asyncio.Event
    ) -> Export | None:
        """Have a prefill replica compute the prompt. Return None if `aborted` is set first."""
        if aborted.is_set():
            return None
        request = _without_last_token(processed, self._engine.client.input_processor.info)
        changes = self._changes.affecting_kv(request.lora)
        # The prefill replica shares and caches by tenant too, but only this one charges a quota.
        tenant = processed.tenant and Tenant(processed.tenant.name, processed.tenant.weight)
        response = self._prefill.export.remote(request, self._config.build, changes, tenant)
        answer, abort = asyncio.ensure_future(response), asyncio.create_task(aborted.wait())
        await asyncio.wait([answer, abort], return_when=asyncio.FIRST_COMPLETED)
        abort.cancel()
        if answer.done() and not answer.cancelled():
            found: Export | None = answer.result()
            return found
        response.cancel()
        answer.cancel()
        # The call may have returned already, and left its blocks held.
        request_id = replace(processed, request_id=str(request.request_id)).scoped_id
        self._spawn(self._prefill_replicas.each("cancel", {"request_id": request_id}))
        return None

    async def _fetch(
        self, export: Export, blocks: Any, processed: ProcessedRequest
    ) -> list[int] | None:
        """Copy the KV into `blocks`, and return only once no worker writes any more.

        Return the weights' version, the bytes and the microseconds, or None if the KV is unusable.
        """
        ours = [page for _, page in blocks.pop()] if export.state_pages else []
        state_pages = export.state_pages, ours
        pairs = [  # The last groups may be a draft model's, which only one side has.
            [(table[index], block) for index, block in own]
            for table, own in zip(export.tables, blocks, strict=False)
        ]
        same_adapter = export.adapter == processed.engine_request.sampling.adapter
        workers = self._actors.workers if same_adapter else []
        fetches = (
            one.fetch_kv.remote(export.workers, export.tp, pairs, state_pages) for one in workers
        )
        began, sizes = time.monotonic(), await asyncio.gather(*fetches, return_exceptions=True)
        took = round((time.monotonic() - began) * 1e6)
        held = await self._prefill_replicas.ask(
            export.replica, "end_export", {"key": export.key}, timed=True
        )
        total = 0
        for size in sizes:
            if isinstance(size, BaseException):
                raise size
            total += size
        return [export.weights_version, total, took] if sizes and held == [True] else None

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()

    async def _wake(self) -> None:
        """Make Serve start a prefill replica, which it does for a call that finds none."""
        with suppress(Exception):  # `serve status` says why none starts.
            await self._prefill.wake.remote()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        """Run a task outside the request's context, in which a hang-up would cancel its calls."""
        self._tasks.add(task := asyncio.create_task(work, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task


async def export(
    request: Request, engine: AsyncLLM, actors: ActorManager, replica: ReplicaInfo
) -> Export | None:
    """Compute a prompt on this prefill replica. Return None if that fails or is cancelled."""

    def on_update(state: RequestState) -> None:
        if state.done:
            state.take()
            engine.count_open(-1)

    processed = await asyncio.to_thread(engine.process, request, False, time.monotonic())
    engine_request = processed.engine_request
    engine_request.kv_transfer = KVTransferRole.EXPORT.value
    engine.client.start([processed], on_update)
    engine.count_open(1)
    try:
        found = await engine.ask("await_export", engine_request.key)
    except BaseException:
        engine.cancel(processed.scoped_id)
        raise
    if found is None:
        return None
    version, tables, state_pages = found
    source = replica, engine_request.key, actors.workers, actors.tp
    return Export(*source, tables, state_pages, version, engine_request.sampling.adapter)


async def announce_to(decode: Registry) -> None:
    """Tell the decode replicas that a prefill replica is ready, sooner than their polls would."""
    replica_set = ReplicaSet(ReplicaRegistry(decode), elastic=True)
    async with replica_set.session:
        await replica_set.each("refresh_prefill", {}, timed=True)


def _without_last_token(processed: ProcessedRequest, info: WorkerInfo) -> Request:
    """Return the request for the prefill replica, whose prompt lacks the last token.

    The decode replica computes that token itself, to get its logits. A draft head's last KV is
    made from it too, so the prefill replica must then sample it.
    """
    given = vars(processed.request)
    fields = {name: given.get(name) for name in _COPIED_FIELDS}
    fields |= {name: given[name][:-1] for name in _PER_TOKEN_FIELDS if name in given}
    *prompt, last = processed.engine_request.prompt[processed.start :].tolist()
    if info.draft_head and last < info.vocab_size:
        fields["allowed_token_ids"] = [last]
    return Request(prompt, max_tokens=0, request_id=secrets.token_hex(16), **fields)
