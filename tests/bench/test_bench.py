import asyncio
import json
import math
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from aiohttp import test_utils, web

from tokenloom import ConfigError, RequestError
from tokenloom.bench import agents
from tokenloom.bench.offline import timed_run
from tokenloom.bench.server import Server
from tokenloom.bench.timings import Timing, poisson_offsets, summarize
from tokenloom.bench.workloads import BenchRequest, make_requests


def test_figures_follow_from_the_timings():
    row = summarize([Timing(0, [1, 2, 4], tokens=6), Timing(2, [5, 8], tokens=10)])
    assert (row["out_tok_s"], row["ttft_p50_ms"], row["gap_p50_ms"], row["gap_p99_ms"]) == (
        2,
        2000,
        2000,
        2980,
    )


def test_poisson_gaps_are_exponential():
    gaps = np.diff(poisson_offsets(rate=50, count=20000))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.03)


def test_a_run_that_gave_too_few_tokens_gives_no_figure(llm):
    with pytest.raises(ConfigError, match="12 of 20 tokens"):
        timed_run(llm, [BenchRequest([5] * 500, 20)])


def test_the_schema_workload_runs_to_its_full_length_inside_its_grammar(llm):
    (request, *_) = make_requests("schema", 0)
    _, (result,) = timed_run(llm, [replace(request, prompt=[5] * 8)])
    assert result.outputs[0].text.lstrip().startswith("[") and result.aux.output_tokens == 128


def test_the_isolation_benchmark_has_a_row_for_every_field():
    from benchmarks.isolation_requests import fields_without_a_row

    assert fields_without_a_row() == []


def test_an_agents_history_grows_behind_a_system_prompt_that_all_clients_share():
    load = agents.ChatLoad("agent")
    first, second = ([body["messages"] for body in load.requests(client)] for client in range(2))
    assert [len(messages) for messages in first] == list(range(2, 18, 2))
    assert all(after[: len(before)] == before for before, after in pairwise(first))
    assert first[0][0] == second[0][0] and first[0][1] != second[0][1]
    assert [len(turn["content"].split()) for turn in first[1]] == [4001, 601, 61, 601]


@pytest.mark.parametrize(("name", "schemas"), [("plain", 0), ("json", 1), ("schemas", 6)])
def test_short_chats_differ_in_how_many_schemas_they_bring(name, schemas):
    load = agents.ChatLoad(name)
    formats = [body.get("response_format") for one in range(2) for body in load.requests(one)]
    assert len(formats) == 6 and len({json.dumps(one) for one in formats if one}) == schemas


def chat_load(name, first_delta, longest=math.inf):
    """Run a load on a mock server, whose every reply is this delta and then two more tokens."""
    sizes = []

    async def chat(request):
        sizes.append(size := len((await request.json())["messages"][-1]["content"].split()))
        if size > longest:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        await asyncio.sleep(0.05)
        chunks = [{"choices": [{"delta": one}]} for one in [first_delta, *[{"content": "a"}] * 2]]
        chunks.append({"choices": [], "usage": {"prompt_tokens": size, "completion_tokens": 3}})
        return web.Response(text="".join(f"data: {json.dumps(one)}\n\n" for one in chunks))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", chat)
        async with test_utils.TestServer(app, host="127.0.0.1") as server:
            return await agents.measure(Server(f"127.0.0.1:{server.port}"), "m", name, 2)

    with mock.patch.object(agents, "summarize", wraps=summarize) as spy:
        return asyncio.run(run()), sizes, spy.call_args.args[0]


@pytest.mark.parametrize(("content", "chunks"), [("", 2), ("a", 3)])
def test_a_chunk_with_the_role_counts_only_if_it_has_a_token(content, chunks):
    *_, timings = chat_load("plain", {"role": "assistant", "content": content})
    assert [len(timing.chunks) for timing in timings] == [chunks] * 6


def test_the_long_prompts_of_steady_are_sent_but_not_measured():
    row, sizes, _ = chat_load("steady", {"content": "a"})
    assert 5001 in sizes and (row["requests"], row["longest_prompt"]) == (6, 121)


def test_steady_gives_no_figure_if_its_long_prompts_are_refused():
    with pytest.raises(RequestError, match="too long"):
        chat_load("steady", {"content": "a"}, longest=1000)
