"""A worker without a model, which checks the scheduler's use of slots and blocks.

A KV cell holds a fingerprint of all the tokens up to it, so reading a wrong or stale block shows.
"""

import time
from collections import deque
from itertools import product

import numpy as np

from tokenloom.engine.frames import Job, Sampling, StepResult, WorkerInfo

VOCAB = 12
POISON = 11  # as a prompt's first token, it makes the logits non-finite


def fingerprint(tokens):
    return hash(tuple(map(int, tokens)))


def next_token(tokens, seed):
    return -1 if tokens[0] == POISON else fingerprint([*tokens, seed]) % POISON


def worker_info(**changes):
    limits = {
        "max_model_len": 64, "max_batch_size": 4, "max_num_tokens": 16, "block_size": 4,
        "blocks": 64, "windows": [0], "steps_in_flight": 2,
    }  # fmt: skip
    return WorkerInfo("fake", "", VOCAB, **limits | changes, memory={}, start_seconds={})


def job(key, prompt, max_tokens, samples=1, stops=(), salt="", streamed=False, **more):
    prompt, more = np.array(prompt, np.int32), {"arrival": time.monotonic(), **more}
    common = prompt, samples, len(prompt) + max_tokens, Sampling(key), stops, salt, streamed
    return Job(key, *common, request_id=f"r{key}", **more)


class FakeWorker:
    def __init__(self, info):
        self.info, self.steps = info, []
        self.cells = {}  # (group, block, offset) -> fingerprint
        self.host = {}
        self.tables, self.tokens, self.lengths, self.seeds = {}, {}, {}, {}
        self.in_flight = deque()  # (slots, blocks, result)

    def launch(self, step):
        self.steps.append(step)
        assert len(self.in_flight) < self.info.steps_in_flight
        assert (step.counts > 0).all() and step.counts.sum() <= self.info.max_num_tokens
        assert len(set(step.slots)) == len(step.slots)
        for slot in step.leaves:
            assert not any(slot in slots for slots, _, _ in self.in_flight)
            del self.tokens[slot]
        for join in step.joins:
            assert join.slot not in self.tokens and join.slot < self.info.max_batch_size
            self.tokens[join.slot], self.lengths[join.slot] = join.tokens.tolist(), join.computed
            self.seeds[join.slot] = join.sampling.seed + join.sample
        for group, slot, index, block in np.reshape(step.blocks, (-1, 4)).tolist():
            assert 0 <= block < self.info.blocks
            self.tables[group, slot, index] = block
        for kind, moves in ("store", step.stores), ("load", step.loads):
            for group, own in enumerate(moves):
                for (block, place), offset in product(own, range(self.info.block_size)):
                    assert 0 <= place < self.info.host_blocks
                    if kind == "store":
                        self.host[group, place, offset] = self.cells[group, block, offset]
                    else:
                        self.cells[group, block, offset] = self.host[group, place, offset]
        for group, source, target in np.reshape(step.copies, (-1, 3)).tolist():
            for offset in range(self.info.block_size):
                self.cells[group, target, offset] = self.cells.get((group, source, offset))
        self._run(step)

    def collect(self):
        return self.in_flight.popleft()[2]

    def blocks_in_flight(self):
        return set().union(*(blocks for _, blocks, _ in self.in_flight))

    def _cells(self, slot, place, start):
        """In the groups where a token from `start` on can see it."""
        index, offset = divmod(place, self.info.block_size)
        groups = [
            g for g, window in enumerate(self.info.windows) if not 0 < window <= start - place
        ]
        return [(group, self.tables[group, slot, index], offset) for group in groups]

    def _run(self, step):
        slots, used, drawn, writes = step.slots.tolist(), set(), [], {}
        for slot, count in zip(slots, step.counts.tolist(), strict=True):
            tokens, start = self.tokens[slot], self.lengths[slot]
            assert start + count <= len(tokens)
            for place in range(start + count):
                for cell in self._cells(slot, place, start):
                    if not self.info.windows[cell[0]]:
                        used.add(cell[:2])
                    if place >= start:
                        assert cell not in writes
                        writes[cell] = fingerprint(tokens[: place + 1])
                    else:
                        assert self.cells[cell] == fingerprint(tokens[: place + 1])
            self.lengths[slot] += count
        self.cells.update(writes)
        for slot in step.slots[step.draws > 0].tolist():
            assert self.lengths[slot] == len(self.tokens[slot])
            drawn.append(next_token(self.tokens[slot], self.seeds[slot]))
            self.tokens[slot].append(max(drawn[-1], 0))
        self.in_flight.append((slots, used, StepResult(np.array(drawn, np.int32), [])))
