"""The real scheduler, turned by hand before the fake worker."""

from collections import defaultdict

import pytest

from tests.support.fake_worker import FakeWorker, worker_info
from tokenloom import Config
from tokenloom.engine.scheduling.control import Control
from tokenloom.engine.scheduling.scheduler import Scheduler

_SETTINGS = "prefix_cache", "policy", "chunking", "auto_tune", "speculation"


class Rig:
    def __init__(self, gates=(), **limits):
        config = Config("fake", **{name: limits.pop(name, None) for name in _SETTINGS})
        self.worker = FakeWorker(worker_info(**limits))
        self.scheduler = Scheduler(self.worker.info, config, gates)
        self.control = Control(self.scheduler, self.worker.call)
        self.tokens, self.endings = defaultdict(list), {}

    def turn(self):
        self.control.advance()
        while step := self.scheduler.schedule():
            self.worker.launch(step)
        self.check_held()
        if self.scheduler.busy:
            self.scheduler.complete(self.worker.collect())
        self.check_held()
        if updates := self.scheduler.outbox.take():
            for key, token in zip(updates.keys, updates.tokens, strict=True):
                assert key not in self.endings
                self.tokens[key].append(token)
            for report in updates.reports:
                assert report.key not in self.endings
                self.tokens[report.key] += report.tokens
                if report.finish_reason:
                    self.endings[report.key] = report

    def check_held(self):
        pools = [group.device for group in self.scheduler.roster.kv._groups]
        assert all(pools[group].holders(block) for group, block in self.worker.blocks_in_flight())

    def run(self, *jobs):
        for one in jobs:
            self.scheduler.add(one)
        for _ in range(5000):
            self.turn()
            if not (self.scheduler.has_sequences or self.control.pending):
                return
        pytest.fail("the scheduler is stuck")
