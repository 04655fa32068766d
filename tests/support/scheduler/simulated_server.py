"""A server on a simulated clock: the real scheduler, with steps that take what an H100's would.

`python -m tests.support.scheduler.simulated_server` prints the chat loads' figures with and
without pacing. Steps cost what cuBLAS and FlashAttention were measured to take. Grammar masks cost
nothing here.
"""

import heapq
import json
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from unittest import mock

import numpy as np

from tests.support.scheduler.fake_worker import make_request, worker_info
from tokenloom import Config
from tokenloom.bench.agents import CLIENTS, INTERRUPTION_SECONDS, ChatLoad
from tokenloom.bench.timings import Timing, summarize
from tokenloom.engine.core import build_scheduler
from tokenloom.engine.messages import StepOutput
from tokenloom.engine.tenants import Tenant

BLOCK = 64
GRAPH_SIZES = 16, *range(32, 257, 32), 320, 384, 512  # the 8B shape's
UNPACED = {"step_time_budget": 3600}
# The front end's seconds: on its event loop for each request, and then on a thread or a wire.
A_REQUEST, A_SCHEMA, A_NEW_TOKEN, LINK = 1.2e-3, 2e-3, 2e-6, 1e-3


@dataclass(frozen=True)
class Device:
    """The seconds that the parts of a step take."""

    rows: tuple = (1, 32, 256, 8192)
    matmuls: tuple = (5.35e-3, 5.54e-3, 6.92e-3, 169e-3)  # at those rows, with the output head
    a_key: float = 131072 / 2.88e12  # for decoding to read it
    a_pair: float = 524288 / 550e12  # of a prompt's token and a key
    slowness: float = 1.0

    def seconds(self, counts, lengths, keys):
        rows, prompts = counts.sum(), counts > 1
        rows = -(-rows // 64) * 64 if rows > 64 else rows
        pairs = (counts * (lengths - counts / 2))[prompts].sum()
        matmuls = np.interp(rows, self.rows, self.matmuls)
        return self.slowness * (matmuls + self.a_key * keys + self.a_pair * pairs)


LLAMA_8B = Device()


class SimulatedServer:
    """Runs clients, which are generators. They yield requests and pauses, and get `Timing`s."""

    def __init__(self, device=LLAMA_8B, **settings):
        info = worker_info(
            max_model_len=1 << 17, max_batch_size=256, max_num_tokens=8192, block_size=BLOCK,
            blocks=6500, graph_sizes=GRAPH_SIZES,
        )  # fmt: skip
        self.now, self.steps = 0.0, []  # each step's token counts
        self._device, self._scheduler = device, build_scheduler(info, Config("fake", **settings))
        self.tenant_tokens = Counter()  # that steps have computed, but not recomputed
        self._computed = Counter()  # by key
        self._events, self._order, self._keys = [], count(), count()
        self._results, self._device_free_at, self._loop_free_at = deque(), 0.0, 0.0
        self._lengths, self._open = np.zeros(info.max_batch_size, np.int64), {}

    def run(self, clients, background=()):
        """Run until all of `clients` have ended."""
        self._left = set(clients)
        for client in *background, *clients:
            self._resume(client, None, self.now)
        with mock.patch("time.monotonic", lambda: self.now):
            while self._left:
                self._iterate()

    @property
    def cached_tokens(self):
        return self._scheduler.state.stats.totals()["cached_tokens"]

    def chunks(self, key):
        """Return when each chunk came, for a request that is still running."""
        return self._open[key][1].chunks

    def _iterate(self):
        scheduler = self._scheduler
        while self._events and self._events[0][0] <= self.now:
            heapq.heappop(self._events)[2]()
        while step := scheduler.schedule():
            self._launch(step)
        if not scheduler.busy:
            self.now = self._events[0][0] if self._events else self.now
            return
        self.now, output = self._results.popleft()
        scheduler.update_from_output(output)
        if outputs := scheduler.outbox.take():
            self._deliver(outputs)

    def _launch(self, step):
        for new in step.new_sequences:
            self._lengths[new.slot] = new.computed
        self._lengths[step.slots] += step.counts
        lengths, decoding = self._lengths[step.slots], step.slots[step.counts == 1].tolist()
        running = self._scheduler.state.table.running
        for slot, length in zip(step.slots.tolist(), lengths.tolist(), strict=True):
            if (new := length - self._computed[(one := running[slot]).key]) > 0:
                self._computed[one.key] = length
                self.tenant_tokens[one.request.tenant] += new
        tables = [running[slot].block_table.tables[0] for slot in decoding]
        keys = lengths[step.counts == 1].sum() - BLOCK * (len(tables) - 1) * _shared(tables)
        seconds = self._device.seconds(step.counts, lengths, keys)
        self._device_free_at = max(self._device_free_at, self.now) + seconds
        tokens = np.zeros(step.sample_rows.sum(), np.int32)
        self._results.append((self._device_free_at, StepOutput(tokens, [])))
        self.steps.append(step.counts.tolist())

    def _deliver(self, outputs):
        at = self.now + LINK
        for key in outputs.keys:
            self._open[key][1].chunks.append(at)
        for update in outputs.sequence_updates:
            self._open[update.key][1].chunks.append(at)
            if update.finish_reason:
                self._resume(*self._open.pop(update.key), at)

    def _resume(self, client, answer, at):
        try:
            asked = client.send(answer)
        except StopIteration:
            self._left.discard(client)
            return
        if not isinstance(asked, Ask):
            self._schedule(at + asked, lambda: self._resume(client, None, at + asked))
            return
        key, self._loop_free_at = next(self._keys), max(self._loop_free_at, at + LINK) + A_REQUEST
        request = make_request(
            key, asked.prompt, asked.tokens, streamed=asked.stream, is_stream=asked.stream,
            arrival=self._loop_free_at,
        )  # fmt: skip
        if asked.tenant:
            request.tenant, request.weight = asked.tenant.name, asked.tenant.weight
            request.share, request.priority = f"call {key}", asked.priority
        self._open[key] = client, Timing(at, [], asked.tokens)
        ready = self._loop_free_at + asked.preparation
        self._schedule(ready, lambda: self._scheduler.add_request(request))

    def _schedule(self, at, action):
        heapq.heappush(self._events, (at, next(self._order), action))


def _shared(tables):
    """Count the leading blocks that all of these sequences share, and that a step reads once."""
    if len(tables) < 2:
        return 0
    pairs = enumerate(zip(min(tables), max(tables), strict=False))
    return next((index for index, (low, high) in pairs if low != high), 0)


@dataclass(frozen=True)
class Ask:
    prompt: np.ndarray
    tokens: int
    stream: bool = True
    preparation: float = 0.0  # the seconds of tokenizing it and compiling its grammar
    tenant: Tenant | None = None
    priority: int = 0


def chat(body):
    """Turn a chat into a request, at the four bytes a token of SmolLM2 on this text."""
    messages = body["messages"]
    turns = [f"<{turn['role']}>{turn['content']}" for turn in messages]
    text = ("" if len(messages) > 1 else "a default system prompt " * 5) + "".join(turns)
    prompt = np.frombuffer((raw := text.encode("ascii", "replace"))[: len(raw) // 4 * 4], np.int32)
    new = len(prompt) if len(messages) < 3 else len("".join(turns[-2:])) // 4
    preparation = A_NEW_TOKEN * new + A_SCHEMA * ("response_format" in body)
    return Ask(prompt, body["max_tokens"], preparation=preparation)


def in_turn(asks, timings):
    """A client that sends each request once the last has been answered."""
    for ask in asks:
        timings.append((yield ask))


def simulate(name, device=LLAMA_8B, **settings):
    """Return the figures of one of the chat loads."""

    def interrupt():
        for body in load.interruptions():
            timing = yield chat(body)
            yield max(timing.sent + INTERRUPTION_SECONDS - timing.chunks[-1], 0)

    load, timings = ChatLoad(name), []
    clients = [in_turn(map(chat, load.requests(one)), timings) for one in range(CLIENTS[name])]
    SimulatedServer(device, **settings).run(clients, [interrupt()])
    return summarize(timings, "lower")


if __name__ == "__main__":
    for name in CLIENTS:
        for paced in False, True:
            figures = simulate(name, **({} if paced else UNPACED))
            print(json.dumps({"load": name, "paced": paced, **figures}))
