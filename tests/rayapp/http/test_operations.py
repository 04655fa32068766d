"""`/admin`, `/metrics`, the dashboard, `user_config` and `tokenloom top`, without Ray."""

import asyncio
import io
import json
import re
import socket
import threading
from pathlib import Path

import httpx2
import jsonschema
import msgpack
import numpy as np
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from tests.support.models import adapters
from tests.support.scripted import in_a_loop, model, serving
from tests.support.servers import eventually, free_port, tokenloom
from tokenloom import LLM, ConfigError
from tokenloom.cli.top import Snapshot, render, top
from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.controls import CONTROL_CALLS
from tokenloom.rayapp.config import ADMIN_KEY_VARIABLE, HttpConfig, admin_digest
from tokenloom.rayapp.http.app import build_http_app
from tokenloom.rayapp.http.serialization import JSON, MSGPACK, from_msgpack
from tokenloom.rayapp.replica.lifecycle import LimitsConfig

NAME, KEY = 'a "model"\\\n} é', "sesame"
ENDLESS = {"max_tokens": 10**5, "ignore_eos": True}
DASHBOARD = Path(__file__).parents[3] / "docs/grafana.json"


class Engine:
    """An `LLM`, with as much of a replica's client as these routes use."""

    model_name, aliases = NAME, ()

    def __init__(self, llm):
        self._llm = llm

    async def stats(self):
        return await self.control("stats")

    async def control(self, name, /, **arguments):
        return await asyncio.to_thread(getattr(self._llm, name), **arguments)


@pytest.fixture(scope="module")
def own(tiny):
    with LLM(
        tiny("llama"),
        max_batch_size=4,
        max_num_tokens=64,
        kv_cache_tokens=1 << 17,
        hf_overrides={"max_position_embeddings": 1 << 17},
        logits_processors={"force": "tests.support.engine.processors:force_client_ids"},
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def url(own):
    app = build_http_app(Engine(own), HttpConfig(admin_key=admin_digest(KEY)))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def http(url):
    headers = {"authorization": f"Bearer {KEY}", "content-type": JSON}
    with httpx2.Client(base_url=url, headers=headers, trust_env=False) as client:
        yield client


def test_every_call_answers_as_the_openapi_document_says(http, own, tiny, tmp_path):
    document = http.get("/openapi.json").json()

    def conforms(value, described):
        whole = described["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(whole).is_valid(value)

    for name in CONTROL_CALLS:
        own.wake_up()
        own.start_profile()
        own.generate("Hi", max_tokens=2, ignore_eos=True)  # which leaves no step in flight
        item = document["paths"][path := f"/admin/{name}"]
        takes = item["post"]["requestBody"]["content"][JSON]
        body = {"path": str(tiny("llama"))} if name == "update_weights" else takes["example"]
        if name == "load_lora":
            body |= {"path": str(adapters.write(tiny("llama"), tmp_path, "usual"))}
        reply = http.post(path, json=body) if body else http.post(path)
        assert reply.status_code == 200 and conforms(body, takes), reply.text
        assert conforms(reply.json(), item["post"]["responses"]["200"]["content"][JSON])
        assert http.post(path, json=body | {"x": 1}).json()["error"]["code"] == "unknown_field"
        got = http.get(path, params=body)
        assert got.json() == reply.json() if "get" in item else got.status_code == 405
    own.stop_profile()


@pytest.mark.parametrize(
    ("path", "headers", "body", "status", "says"),
    [
        ("reset_stats", {"authorization": ""}, "", 401, "admin key"),
        ("reset_stats", {"authorization": "Bearer sesam"}, "", 401, "admin key"),
        ("reset_stats", {"authorization": f"Basic {KEY}"}, "", 401, "admin key"),
        ("reset_stats", {"content-type": ""}, "", 415, "Content-Type"),
        ("reset_stats", {"content-type": f"text/plain; {JSON}"}, "{}", 415, "text/plain"),
        ("reset_stats", {"origin": "null"}, "", 403, "web page"),
        ("release_cache", {"origin": "null", "content-type": "text/plain"}, "{}", 403, "web page"),
        ("set_limits?max_batch_size=1", {}, "", 400, "in the body"),
        ("set_limits", {}, "[]", 400, "object"),
        ("set_limits", {}, '{"max_batch_sise": 1}', 400, "did you mean"),
        ("set_limits", {}, '{"max_batch_size": "1"}', 400, "max_batch_size"),
        ("capacity", {}, '{"input_len": 1}', 400, "output_len is required"),
        ("info", {}, '{"model": "other"}', 404, "not served"),
        ("set_logits_processors", {}, '{"batched": "os:getcwd"}', 400, "unknown logits processor"),
        ("close", {}, "", 404, "Not Found"),
    ],
)
def test_a_bad_call_is_refused(http, path, headers, body, status, says):
    reply = http.post(f"/admin/{path}", headers=headers, content=body)
    assert reply.status_code == status and says in reply.json()["error"]["message"]


def test_null_removes_the_batched_processor_and_leaving_it_out_does_not(http, own):
    for body, has in ({"batched": "force"}, True), ({}, True), ({"batched": None}, False):
        assert http.post("/admin/set_logits_processors", json=body).is_success
        assert own.info()["batched_logits_processor"] is has


def test_captured_tensors_come_in_either_format(http, own):
    def capture(**how):
        own.capture_tensors(["logits", "embedding"])
        own.reset_prefix_cache()
        own.generate("tea " * 15, max_tokens=1)
        return http.post("/admin/capture_tensors", **how)

    (lists,) = capture().json().values()
    packed = capture(content=msgpack.packb({}), headers={"content-type": MSGPACK})
    (arrays,) = from_msgpack(packed.content).values()
    assert arrays.keys() == {"logits", "embedding"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.array(lists[name], "float32"), array, strict=True)


def test_the_key_comes_from_the_environment_and_a_bad_one_is_not_quoted(monkeypatch):
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, KEY)
    assert admin_digest(None) == admin_digest(KEY) != admin_digest("other")
    for bad in "", "open sesame", 1234:
        with pytest.raises(ConfigError, match=r"^admin_key must be text of[^\d']*no spaces$"):
            admin_digest(bad)


@in_a_loop
async def test_a_full_server_says_when_to_retry_and_still_cancels():
    async with serving(model(max_queued=0), lambda job: [None]) as server:
        body = {"prompt": "Hi", "n": 8, "request_id": "wide"}
        running = asyncio.create_task(server.http.post("/generate", json=body))
        while not server.jobs:
            await asyncio.sleep(0)
        for path in "/generate", "/v1/completions":
            reply = await server.http.post(path, json={"prompt": "Hi"})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert (await server.http.post("/admin/cancel", json={"request_id": []})).status_code == 400
        assert (await server.http.post("/admin/cancel", json={"request_id": "wide"})).json()
        assert (await running).json()["state"] == "STOPPED"


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("model") for sample in samples} == {NAME}
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_metrics_count_what_ran(http, own):
    before = scrape(http)
    result = own.generate("Hello", max_tokens=5, ignore_eos=True)
    after = scrape(http)
    expected = {
        ("tokenloom_prompt_tokens_total",): result.aux.input_tokens,
        ("tokenloom_output_tokens_total",): 5,
        ("tokenloom_ended_total", "length"): 1,
        ("tokenloom_ended_total", "error"): 0,
        ("tokenloom_first_token_seconds_count",): 1,
        ("tokenloom_queue_seconds_count",): 1,
        ("tokenloom_total_seconds_count",): 1,
        ("tokenloom_http_requests_total", "/metrics", "200"): 1,
        ("tokenloom_gap_seconds_bucket", "+Inf"): 4,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    waited, took = (
        after[key] - before[key]
        for key in (("tokenloom_queue_seconds_sum",), ("tokenloom_total_seconds_sum",))
    )
    assert waited == pytest.approx(result.aux.wait_time_us / 1e6)
    assert result.aux.first_token_time_us < took * 1e6 < result.aux.total_time_us


def test_the_dashboard_queries_only_metrics_that_exist(http):
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries.append(dashboard["templating"]["list"][-1]["query"])
    http.get("/stats")  # The count of answers has no series before the first.
    served = {name for name, *_ in scrape(http)}
    for query in queries:
        names = {f"tokenloom{rest}" for rest in re.findall(r"\$\{prefix\}(\w+)", query)}
        assert names and names <= served, query


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ({"max_num_seq": 1}, "unknown key"),
        ({"max_batch_size": 5}, "at most the 4"),
        ({"max_batch_size": True}, "max_batch_size must be"),
        ([1], "must be an object"),
    ],
)
@in_a_loop
async def test_a_bad_user_config_fails_a_start_but_not_a_live_replica(own, monkeypatch, bad, says):
    errors = []
    monkeypatch.setattr(
        "tokenloom.rayapp.replica.lifecycle.logger.error", lambda _, e: errors.append(e)
    )
    with pytest.raises(ConfigError, match=says):
        await LimitsConfig(Engine(own)).apply(bad)
    live = LimitsConfig(Engine(own))
    for config, batch in ({"max_batch_size": 1}, 1), (bad, 1), ({"max_num_tokens": 8}, 4), ({}, 4):
        await live.apply(config)
        assert own.stats()["limits"]["max_batch_size"] == batch
    assert own.stats()["limits"]["max_num_tokens"] == 64
    assert len(errors) == 1 and says in str(errors[0])


def test_top_prints_one_frame_in_which_an_id_is_only_text(url, own, capsys):
    future = own.submit("Go", request_id="[red]x[/]\x1b[2J\n:cat:", **ENDLESS)
    try:
        eventually(own.request_stats)
        top(url, 0.05, KEY)
        shown = capsys.readouterr().out
        top(f"{url}/v1", 0.05, None)
    finally:
        future.cancel()
    assert r"[red]x[/]\x1b[2J\n:cat:" in shown and "\x1b" not in shown
    assert shown.count("1 running of 4") == 1
    assert "--admin-key" in capsys.readouterr().out
    with pytest.raises(RequestError, match="key was refused"):
        top(url, 0.05, "wrong")


def test_tops_rates_and_percentiles_are_of_the_interval(own):
    def reading(at, tokens, counts):
        stats = own.stats()
        gaps = {"bounds": [0.01, 0.1], "counts": counts}
        stats["totals"] |= {"output_tokens": tokens, "gap_seconds": gaps}
        return Snapshot(at, stats, [])

    console = Console(file=io.StringIO(), width=120)
    console.print(render("", reading(1, 100, [0, 900, 0]), reading(3, 300, [60, 935, 5]), 24))
    assert "100 output tokens/s" in (shown := console.file.getvalue())
    assert "p50 <= 10.0 ms, p90 <= 100.0 ms, p99 > 0.1 s" in shown


def test_top_without_a_server_is_one_line():
    done = tokenloom("top", "--url", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1 and re.fullmatch(r"error: .*is a server running.*\n", done.stderr)
