"""The HTTP front end alone under many streams: uvicorn and uvloop before a scripted fast model.

    python -m benchmarks.many_streams CLIENTS [WAKEUPS_AN_ITERATION ...]

Each client makes requests of 256 tokens, one after another, each on a new connection.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import time

import numpy as np
import uvicorn
import uvloop

from tests.support.scripted import Scheduler, model
from tokenloom.engine.frames import CODEC, Job, Report, Updates
from tokenloom.rayapp.http import wakeups
from tokenloom.rayapp.http.routes import build_http_app

STEP_SECONDS, TOKENS, ROUNDS = 0.004, 256, 3
BODY = json.dumps({"prompt": "Hi", "max_tokens": TOKENS, "stream": True}).encode()
HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
)


class FastModel(Scheduler):
    """Steps by the clock, as another process would, however busy the loop is."""

    def write(self, data):
        jobs = [job for job in CODEC.take_frames(bytearray(data)) if isinstance(job, Job)]
        self.live |= {job.key: int(time.monotonic() / STEP_SECONDS) + TOKENS for job in jobs}

    async def run(self):
        step = int(time.monotonic() / STEP_SECONDS)
        while True:
            await asyncio.sleep(max((step + 1) * STEP_SECONDS - time.monotonic(), 0.001))
            frames = []
            while step < int(time.monotonic() / STEP_SECONDS):
                step += 1
                keys = [key for key, last in self.live.items() if 0 < last - step < TOKENS]
                ended = [key for key, last in self.live.items() if last == step]
                reports = [Report(key, [70], "length", None, 1, 2, 1, 0, 0, 0) for key in ended]
                frames.append(CODEC.frame(Updates(keys, [70] * len(keys), [], reports, [])))
                for key in ended:
                    del self.live[key]
            self.engine.data_received(b"".join(frames))


async def serve(listener):
    scheduler = FastModel(model(), None, 1)
    server = uvicorn.Server(uvicorn.Config(build_http_app(scheduler.engine), log_level="error"))
    await asyncio.gather(scheduler.run(), server.serve([listener]))


async def client(address):
    rows = []
    for _ in range(ROUNDS):
        start, arrivals = time.monotonic(), []
        reader, writer = await asyncio.open_connection(*address)
        writer.write(HEAD % len(BODY) + BODY)
        while part := await reader.read(1 << 16):
            if b"data: " in part:
                arrivals.append(time.monotonic() - start)
        writer.close()
        rows.append((arrivals[0], max(np.diff(arrivals), default=0), arrivals[-1]))
    return rows


async def load(address, clients):
    await client(address)  # a warm-up
    rows = np.concatenate(await asyncio.gather(*(client(address) for _ in range(clients)))) * 1000
    names = "first token", "longest gap", "whole"
    figures = zip(names, *np.percentile(rows, [50, 99], axis=0), strict=True)
    return ", ".join(f"{name} p50 {p50:.1f} p99 {p99:.1f} ms" for name, p50, p99 in figures)


def main(clients, *bounds):
    model()  # loaded once, before the forks
    for bound in bounds or [wakeups.PER_ITERATION]:
        wakeups.PER_ITERATION = bound
        with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
            server = multiprocessing.get_context("fork").Process(
                target=lambda: uvloop.run(serve(listener))
            )
            server.start()
            try:
                figures = uvloop.run(load(listener.getsockname(), clients))
            finally:
                server.kill()
        print(f"{bound} an iteration: {figures}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
