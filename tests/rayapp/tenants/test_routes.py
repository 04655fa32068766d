"""Tenants over HTTP: on a replica and through a gateway, before scripted engines and real ones."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import httpx2
import pytest

from tests.support.models.pooling import reranker
from tests.support.scripted import HI, Scheduler, in_a_loop, model
from tests.support.serving.bridged import bridged
from tests.support.serving.offline_gateway import listening, offline_gateway, store_in_memory, until
from tokenloom import LLM, Request, RequestError
from tokenloom.cli.chat import chat
from tokenloom.cli.top import top
from tokenloom.engine.frontend.input_processor import validate_request
from tokenloom.engine.sampling.requests import GrammarPayload
from tokenloom.engine.tenants import TENANT, Tenant
from tokenloom.rayapp.config import HttpConfig
from tokenloom.rayapp.http.app import build_http_app, model_routes

CHATS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 100},
    "/v1/completions": {"prompt": ["Hi", "Ho"]},
    "/generate": {"prompt": "Hi"},
}
KEYS = {"api_key": "operator", "admin_key": "admin"}


def key(name):
    return {"authorization": f"Bearer sesame-{name}"}


def tenants(**entries):
    return [{"name": name, "key": f"sesame-{name}", **more} for name, more in entries.items()]


def config(**entries):
    return HttpConfig.pop_from(KEYS | {"tenants": tenants(**entries)}).at("0.0.0.0")


@pytest.fixture(params=["replica", "gateway"])
def served(request, monkeypatch):
    """Gives a function that starts a server, whose context is its client and its scheduler."""

    @asynccontextmanager
    async def start(script=None, **entries):
        script = script or model().says("Hi")
        if request.param == "gateway":
            store_in_memory(monkeypatch)
            async with offline_gateway("tiny", tenants=tenants(**entries), **KEYS) as gateway:
                replica = await gateway.add("tiny", script)
                replica.engine.client.usage.quotas = gateway.plan.http_config.live_tenants.quotas
                yield gateway.http, replica
            return
        replica, http_config = Scheduler(model(), script, 1), config(**entries)
        replica.engine.client.usage.quotas = http_config.live_tenants.quotas
        transport = httpx2.ASGITransport(build_http_app(replica.engine, http_config))
        yield httpx2.AsyncClient(transport=transport, base_url="http://test"), replica

    return start


@in_a_loop
async def test_every_api_gives_the_scheduler_its_keys_tenant_and_weight(served):
    async with served(a={"weight": 3}, b={}) as (http, replica):
        for path, body in CHATS.items():
            for headers, expected in (key("a"), ("a", 3)), ({"x-api-key": "sesame-b"}, ("b", 1)):
                assert (await http.post(path, json=body, headers=headers)).status_code == 200
                assert (replica.jobs[-1].tenant, replica.jobs[-1].weight) == expected
        forged = {"x-api-key": "operator", "x-tokenloom-tenant": '{"name": "a"}'}
        await http.post("/generate", json={"prompt": "Hi"}, headers=forged)
        assert replica.jobs[-1].tenant == ""
        refused = await http.post("/generate", json={"prompt": "Hi"}, headers=key("c"))
        assert refused.status_code == 401 and "sesame" not in refused.text


@in_a_loop
async def test_a_tenants_key_opens_nothing_that_shows_or_ends_others_requests(served):
    async with served(a={}) as (http, _):
        paths = "/stats", "/metrics", "/admin/request_stats", "/v1/models"
        statuses = [(await http.get(path, headers=key("a"))).status_code for path in paths]
        assert statuses == [403, 403, 401, 200]


@in_a_loop
async def test_admin_is_closed_on_loopback_too_when_there_are_tenants_and_no_admin_key():
    http_config = HttpConfig.pop_from({"tenants": []}).at("127.0.0.1")
    app = build_http_app(Scheduler(model(), None, 1).engine, http_config)
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test")
    assert [(await http.get(path)).status_code for path in ("/admin/info", "/stats")] == [403, 401]


@in_a_loop
async def test_tenants_may_use_the_same_id_and_the_operator_cancels_one_by_its_tenant(served):
    async with served(lambda _: [None], a={}, b={}) as (http, replica):
        body = {"prompt": "Hi", "request_id": "mine"}
        first, second = (
            asyncio.create_task(http.post("/generate", json=body, headers=key(name)))
            for name in "ab"
        )
        await until(lambda: len(replica.live) == 2)
        assert (await http.post("/generate", json=body, headers=key("a"))).status_code == 409
        for request_id, found in ("mine", False), ("a/mine", True):
            asked = {"json": {"request_id": request_id}, "headers": {"x-api-key": "admin"}}
            assert (await http.post("/admin/cancel", **asked)).json() is found
        assert (await first).json()["request_id"] == "mine" and len(replica.live) == 1
        second.cancel()


@pytest.mark.parametrize("path", CHATS)
@in_a_loop
async def test_a_used_up_quota_answers_429_in_the_protocols_own_form(served, path):
    script = model().says("x" * 99)
    async with served(script, a={"tokens_per_minute": 60}, b={}) as (http, replica):
        body = CHATS[path] | ({} if "responses" in path else {"max_tokens": 100})
        assert (await http.post(path, json=body, headers=key("a"))).status_code == 200
        used = sum(job.input_tokens + 100 for job in replica.jobs)
        reply = await http.post(path, json=body | {"stream": True}, headers=key("a"))
        assert reply.status_code == 429  # The debt is paid off at a token a second.
        assert used - 70 < int(reply.headers["retry-after"]) <= used - 59
        if path == "/v1/messages":
            assert (reply.json()["type"], reply.json()["error"]["type"]) == (
                "error", "rate_limit_error",
            )  # fmt: skip
        assert reply.json()["error"]["code"] == "rate_limit_exceeded"
        assert (await http.post(path, json=body, headers=key("b"))).status_code == 200


@in_a_loop
async def test_a_burst_gets_only_the_prompts_that_its_quota_holds(served):
    async with served(lambda _: [1], a={"tokens_per_minute": 100}) as (http, _):

        def post(length):
            return http.post("/generate", json={"prompt": [7] * length}, headers=key("a"))

        too_large = await post(101)
        assert too_large.status_code == 400 and "tokens_per_minute" in too_large.text
        replies = await asyncio.gather(*(post(40) for _ in range(8)))
        assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 6
        assert all(reply.is_success or int(reply.headers["retry-after"]) > 1 for reply in replies)


@in_a_loop
async def test_a_tenant_at_its_open_requests_gets_a_place_back_when_one_ends(served):
    async with served(lambda job: [None if job.key < 2 else 1], a={"max_open_requests": 2}) as (
        http, replica,
    ):  # fmt: skip

        def post(**more):
            return http.post("/generate", json={"prompt": "Hi", **more}, headers=key("a"))

        held = [asyncio.create_task(post(request_id=name)) for name in "xy"]
        await until(lambda: len(replica.live) == 2)
        refused = await post()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        replica.engine.cancel("a/x")
        await held[0]
        assert [(await post(**more)).status_code for more in ({"n": -1}, {}, {})] == [400, 200, 200]
        held[1].cancel()


@in_a_loop
async def test_no_route_serves_a_model_that_the_tenant_may_not_use(served):
    async with served(a={"models": ["other"]}, b={"models": ["tiny"]}) as (http, replica):
        for route in model_routes():
            for named in {}, {"model": "tiny"}:
                body = {"json": (route.example or {}) | named}
                if route.method == "GET":
                    body = {"params": named}
                elif "audio" in route.path:
                    body = {"data": named, "files": {"file": b"RIFF"}}
                reply = await http.request(route.method, route.path, headers=key("a"), **body)
                assert reply.status_code == 404, (route.path, reply.text)
        assert not replica.jobs
        body = {"prompt": "Hi", "lora": "theirs"}
        assert (await http.post("/generate", json=body, headers=key("b"))).status_code == 404
        assert (await http.get("/v1/models", headers=key("a"))).json()["data"] == []
        assert (await http.get("/v1/models/tiny", headers=key("a"))).status_code == 404
        assert (await http.get("/v1/models/tiny", headers=key("b"))).status_code == 200


@in_a_loop
async def test_a_gateway_shows_a_tenant_only_its_own_models_and_adapters(monkeypatch):
    store_in_memory(monkeypatch)
    first = {"model": "first", "loras": {"ours": "/a", "theirs": "/b"}}
    listed = tenants(a={"models": ["second", "ours"]})
    async with offline_gateway(first, "second", tenants=listed) as gateway:
        replica, http = await gateway.add("second", model().says("Hi")), gateway.http
        found = (await http.get("/v1/models", headers=key("a"))).json()["data"]
        assert [entry["id"] for entry in found] == ["second", "ours"]
        for name in "first", "theirs":
            reply = await http.post("/generate", json={"model": name}, headers=key("a"))
            assert reply.status_code == 404 and "only 'second'" in reply.text
        await http.post("/generate", json={"prompt": "Hi"}, headers=key("a"))
        assert len(replica.jobs) == 1 and not gateway.pools["first"].handle.calls


@in_a_loop
async def test_the_commands_say_what_a_tenants_key_does_not_open(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_API_KEY", "sesame-a")
    app = build_http_app(Scheduler(model(), None, 1).engine, config(a={"models": ["other"]}))
    async with listening(app) as http:
        url = str(http.base_url)
        with pytest.raises(RequestError, match="lists no model that this key may use"):
            await asyncio.to_thread(chat, url)
        with pytest.raises(RequestError, match="a tenant's key opens no statistics"):
            await asyncio.to_thread(top, url, api_key="sesame-a")
        with pytest.raises(RequestError, match="no such --model"):
            await asyncio.to_thread(top, url, api_key="operator", model="other")
        reply = await http.post("/generate", json={"prompt": "Hi"}, headers=key("a"))
    assert reply.status_code == 404 and "none was given" in reply.text


@in_a_loop
async def test_tenants_share_no_cached_prefix_and_are_counted_apart(tiny, caplog):
    caplog.set_level(logging.INFO, "tokenloom.requests")
    with LLM(tiny("llama"), dtype="float32", block_size=16) as llm:
        async with bridged(llm, config(a={}, b={})) as server:

            async def cached(headers, **more):
                body = {"prompt": [7] * 40, "max_tokens": 3, "ignore_eos": True, **more}
                reply = await server.http.post("/generate", json=body, headers=headers)
                return reply.json()["aux"]["cached_tokens"]

            operator = {"x-api-key": "operator"}
            assert [await cached(key(name)) for name in "aab"] == [0, 32, 0]
            assert [await cached(operator, cache_salt=salt) for salt in (None, "a/")] == [0, 0]
            text = (await server.http.get("/metrics", headers=operator)).text
    for name, value in ("prompt_tokens", 80), ("cached_tokens", 32), ("output_tokens", 6):
        assert f'tokenloom_tenant_{name}_total{{model="tiny",tenant="a"}} {value}.0' in text
    assert 'tokenloom_tenant_answers_total{status="200",tenant="b"} 1.0' in text
    lines = [
        json.loads(record.getMessage()) for record in caplog.records if "tokenloom" in record.name
    ]
    assert [line.get("tenant") for line in lines[:4]] == ["a", "a", "b", None]
    assert "sesame" not in text + caplog.text


@in_a_loop
async def test_the_caches_of_tokens_and_grammars_are_kept_apart_on_threads_too():
    engine, found = Scheduler(served := model("hermes"), None, 1).engine, []
    request = validate_request(Request(messages=[{"role": "user", "content": "moth " * 300}]))
    for name in "aab":
        TENANT.set(Tenant(name))
        await engine.run_on_input_thread(request, served.input_processor.media.tokenize, request)
        grammar = served.process(structured_outputs={"regex": "a"}).payload.get(GrammarPayload)
        found.append((served.tokenizer._cache.bytes, hash(grammar)))
    assert found[0] == found[1] and found[1][0] < found[2][0] and found[1][1] != found[2][1]


@in_a_loop
async def test_reranking_is_charged_and_refused_like_generation():
    body = {"query": "moths", "documents": ["Lamps draw moths."] * 4}
    with LLM(reranker(), dtype="float32") as llm:
        async with bridged(llm, config(a={"tokens_per_minute": 150}, b={})) as server:
            replies = [
                await server.http.post("/v1/rerank", json=body, headers=key(name)) for name in "aab"
            ]
            stats = (await server.http.get("/stats", headers={"x-api-key": "admin"})).json()
    assert [reply.status_code for reply in replies] == [200, 429, 200]
    tokens = replies[0].json()["usage"]["total_tokens"]
    assert stats["tenants"]["prompt_tokens"] == {"a": tokens, "b": tokens}
