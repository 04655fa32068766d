"""Prompts beside streams, on a simulated clock. Nothing here depends on the machine's speed."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.scheduler.simulated_server import (
    LLAMA_8B,
    UNPACED,
    Ask,
    Device,
    SimulatedServer,
    in_turn,
    simulate,
)
from tokenloom import Request
from tokenloom.bench.timings import summarize

# A chunk of a prompt makes a step read all of its experts, where a few streams read only some.
EXPERTS = Device((1, 8, 32, 128, 8192), (2e-3, 3.5e-3, 8e-3, 12e-3, 0.13), 7e-9, 3e-10)


def client(timings, *lengths, output=1, stream=True, delay=0.0):
    """Send one request for each prompt length, in turn. No two prompts share a block."""
    yield delay
    asks = (Ask(np.random.randint(1 << 30, size=length), output, stream) for length in lengths)
    yield from in_turn(asks, timings)


def beside_a_stream(*others, device=LLAMA_8B, **settings):
    """Return the gaps of a stream that lasts as long as these clients, and the steps' sizes."""
    server, stream = SimulatedServer(device, **settings), Ask(np.arange(8), 100_000)
    server.run(others, background=[in_turn([stream], [])])
    return np.diff(server.chunks(0)), [sum(step) for step in server.steps]


# The limits are vLLM's measured figures, or for `steady` the project's targets.
@pytest.mark.parametrize(
    ("load", "first_token_ms", "gap_ms"),
    [("agent", 667, 69), ("plain", 447, 19), ("json", 479, 15), ("schemas", 503, 16),
     ("steady", 200, 50)],
)  # fmt: skip
def test_each_chat_load_gets_shorter_gaps_and_keeps_its_throughput(load, first_token_ms, gap_ms):
    paced, unpaced = simulate(load), simulate(load, **UNPACED)
    assert paced["gap_p99_ms"] < min(gap_ms, unpaced["gap_p99_ms"])
    assert paced["ttft_p99_ms"] < first_token_ms
    assert paced["ttft_p50_ms"] < unpaced["ttft_p50_ms"]
    assert paced["out_tok_s"] > unpaced["out_tok_s"]


def test_requests_that_are_not_streamed_get_the_same_steps_as_without_pacing():
    def steps(**settings):
        server = SimulatedServer(**settings)
        server.run([client([], 20_000, 300 * n, output=9 * n, stream=False) for n in range(1, 9)])
        return server.steps

    assert steps() == steps(**UNPACED)
    assert max(map(sum, steps())) == 8192


def test_a_stop_string_does_not_make_a_request_a_stream(llm):
    process, request = llm._client.process, Request("a", stop=["b"])
    assert not process(request, False).engine_request.is_stream
    assert process(request, True).engine_request.is_stream


def test_a_stream_with_no_other_beside_it_computes_its_prompt_in_whole_steps():
    server = SimulatedServer()
    server.run([client([], 20_000, output=2)])
    assert server.steps == [[8192], [8192], [3616], [1]]


@pytest.mark.parametrize("slowness", [0.5, 1, 2])
def test_chunks_fill_the_budget_on_a_device_of_any_speed(slowness):
    device, prompts = replace(LLAMA_8B, slowness=slowness), client([], *[8000] * 4, delay=0.1)
    gaps, _ = beside_a_stream(prompts, device=device, step_time_budget=0.04)
    assert np.median(gaps[gaps > 0.02]) > 0.034 and gaps.max() < 0.05


def test_chunks_shrink_as_a_long_context_makes_their_tokens_dearer():
    gaps, sizes = beside_a_stream(client([], 30_000, delay=0.1), step_time_budget=0.08)
    *_, late, _ = large = [size for size in sizes if size > 128]
    assert late < 0.6 * max(large) and np.median(gaps[gaps > 0.03]) < 0.1


@pytest.mark.parametrize("length", [7000, 50_000])
def test_a_short_prompt_does_not_wait_for_the_end_of_a_long_one(length):
    short, long = [], []
    beside_a_stream(client(long, length, delay=0.1), client(short, 100, delay=0.25))
    assert short[0].sent < short[0].chunks[0] < min(short[0].sent + 0.05, long[0].chunks[0])


def test_short_prompts_that_never_stop_do_not_starve_a_long_one():
    long, server = [], SimulatedServer()
    flood = [client([], *[200] * 10_000, output=2) for _ in range(16)]
    server.run([client(long, 7000, delay=0.1)], background=flood)
    assert long[0].chunks[0] - long[0].sent < 2


@pytest.mark.parametrize(
    ("device", "clients", "prompt", "output"),
    [(LLAMA_8B, 256, 512, 256), (LLAMA_8B, 32, 4096, 64), (EXPERTS, 32, 2048, 128)],
    ids=["many clients", "mostly prompts", "experts"],
)
def test_a_saturated_server_keeps_its_throughput(device, clients, prompt, output):
    def speed(**settings):
        timings = []
        everyone = [client(timings, *[prompt] * 3, output=output) for _ in range(clients)]
        SimulatedServer(device, **settings).run(everyone)
        return summarize(timings)["out_tok_s"]

    assert speed() > 0.97 * speed(**UNPACED)


def test_a_conversation_that_returns_finds_its_blocks_although_others_overfill_the_cache():
    def conversation():
        history = np.arange(10_000)
        for _ in range(6):
            yield Ask(history, 2)
            yield from client([], 100_000)
            hits.append(server.cached_tokens)
            history = np.append(history, np.arange(1000))

    server, hits = SimulatedServer(), []
    server.run([conversation()])
    earlier_turns = [length // 64 * 64 for length in range(10_000, 15_000, 1000)]
    assert np.diff(hits).tolist() == earlier_turns


@pytest.mark.parametrize("stalled", range(20, 32))
def test_one_stalled_step_does_not_resize_the_later_ones(stalled):
    class Stalling:
        steps = 0

        def seconds(self, *step):
            self.steps += 1
            return LLAMA_8B.seconds(*step) + 0.1 * (self.steps == stalled)

    gaps, _ = beside_a_stream(client([], 4000, 4000, delay=0.1), device=Stalling())
    assert np.sort(gaps)[-2] < 0.02


def test_a_paced_step_fills_the_graph_that_runs_it():
    # This budget has time for about 448 tokens, which the graph of 512 would run.
    _, sizes = beside_a_stream(client([], 8000, delay=0.1), step_time_budget=0.0137)
    assert 512 in sizes
    assert not [size for size in sizes[:-2] if 384 < size < 512]
