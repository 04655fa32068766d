"""What a tenant is charged, and what metrics and the log say of it, when things go wrong."""

import asyncio
import json
import logging
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from tests.support.models.pooling import reranker
from tests.support.scripted import END, INCOMPLETE, Scheduler, in_a_loop, model
from tests.support.serving.bridged import bridged
from tests.support.serving.offline_gateway import offline_gateway, store_in_memory, until
from tokenloom import LLM, Request
from tokenloom.engine.messages import KVTransferRole
from tokenloom.engine.tenants import TENANT, Tenant

PROMPT, KEY = [7] * 40, {"authorization": "Bearer sesame"}
TENANT_A = Tenant("a", tokens_per_minute=1000)


class Charges:
    """Quotas that refuse nothing."""

    tokens = 0

    async def take(self, tenant, tokens):
        self.charge(tenant, tokens)

    def charge(self, tenant, tokens):
        self.tokens += tokens


@pytest.fixture(autouse=True)
def lines(monkeypatch, caplog):
    store_in_memory(monkeypatch)
    caplog.set_level(logging.INFO, "tokenloom.requests")
    return lambda: [json.loads(r.getMessage()) for r in caplog.records if "requests" in r.name]


@asynccontextmanager
async def metered():
    """Gives a gateway, whose replicas from `add_metered` all charge its `charges`."""

    async def add_metered(tokens):
        replica = await gateway.add("tiny", lambda job: tokens)
        replica.engine.client.usage.quotas = gateway.charges
        return replica

    listed = [{"name": "a", "key": "sesame", "tokens_per_minute": 1000}]
    async with offline_gateway("tiny", tenants=listed) as gateway:
        gateway.charges, gateway.add_metered = Charges(), add_metered
        yield gateway


def counted(*engines):
    total = Counter()
    for engine in engines:
        for kind, by_tenant in engine.client.usage.stats().get("tenants", {}).items():
            total[kind] += by_tenant["a"]
    return +total


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("drains", [False, True])
@in_a_loop
async def test_a_request_that_moves_is_charged_and_counted_once(stream, drains):
    async with metered() as gateway:
        first = await gateway.add_metered([70] * 5 + [None])
        body = {"prompt": PROMPT, "max_tokens": 99, "stream": stream}
        reply = asyncio.create_task(gateway.http.post("/v1/completions", json=body, headers=KEY))
        await until(lambda: first.live)
        await asyncio.sleep(0.05)
        if stream:  # This one finds out only from its first token that it has other weights.
            (await gateway.add_metered([70] * 6 + [None])).weights_version = 1
        await gateway.add_metered([70] * 9 + [END])
        if not drains:  # A process that has died reports nothing more.
            first.engine.client.usage.on_end = lambda *_: None
        first.engine.stop("the replica is stopping") if drains else first.die()
        assert "error" not in (await reply).text
        await until(lambda: not any(one.engine.client.live for one in gateway.replicas))
    assert gateway.charges.tokens == 40 + 10
    found = counted(*(replica.engine for replica in gateway.replicas))
    assert [found[kind] for kind in ("requests", "prompt_tokens", "output_tokens")] == [1, 40, 10]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("second", "charged"), [([INCOMPLETE], 0), ([70, END], 40 + 2)])
@in_a_loop
async def test_a_replica_without_whole_weights_charges_nothing(stream, second, charged):
    async with metered() as gateway:
        scripts = iter([[INCOMPLETE], second])
        for _ in range(2):
            (await gateway.add_metered(None))._script = lambda job: next(scripts)
        body = {"prompt": PROMPT, "stream": stream}
        reply = await gateway.http.post("/v1/completions", json=body, headers=KEY)
    assert ("weights_incomplete" in reply.text) == (not charged) and "lost" not in reply.text
    assert gateway.charges.tokens == charged


@in_a_loop
async def test_a_client_that_leaves_is_charged_for_its_output(lines):
    async with metered() as gateway:
        replica = await gateway.add_metered([70] * 5 + [None])
        body = {"prompt": PROMPT, "stream": True}
        async with gateway.http.stream("POST", "/generate", json=body, headers=KEY):
            await until(lambda: replica.live)
            await asyncio.sleep(0.05)
            replica.die()  # This closes the connection, as a gateway does when its client leaves.
        await until(lambda: any("state" in line for line in lines()))
    assert gateway.charges.tokens == 40 + 5


@in_a_loop
async def test_both_lines_of_a_replicas_refusal_have_its_tenant_and_its_code(lines):
    async with metered() as gateway:
        await gateway.add_metered([END])
        await gateway.http.post("/generate", json={"prompt": "Hi", "n": -1}, headers=KEY)
        await until(lambda: len(lines()) == 2)
    assert [(x.get("tenant"), x.get("error_code")) for x in lines()] == [("a", "invalid_value")] * 2


@in_a_loop
async def test_a_tenant_cannot_keep_its_usage_out_of_the_log_as_a_warm_up(lines):
    async with metered() as gateway:
        await gateway.add_metered([70, END])
        await gateway.http.post("/generate", json={"prompt": "Hi", "warmup": True}, headers=KEY)
    assert sum(line.get("output_tokens", 0) for line in lines()) == 2


@in_a_loop
async def test_a_prefill_replica_adds_nothing_to_a_tenants_usage(lines):
    engine = Scheduler(model(), lambda job: [END], 1).engine
    TENANT.set(Tenant("a"))
    processed = engine.process(Request(PROMPT), False, 0)
    processed.engine_request.kv_transfer = KVTransferRole.EXPORT.value
    engine.client.start([processed], lambda _: None)
    await until(lines)
    assert not counted(engine) and "tenant" not in lines()[0]


@in_a_loop
async def test_a_handles_pooling_call_gets_a_line_with_its_tenant_and_tokens(lines):
    with LLM(reranker(), dtype="float32") as llm:
        async with bridged(llm) as server:
            TENANT.set(TENANT_A)
            call = server.engine.input_processor.pooling.score("moths", ["Lamps", "Snow"], {})
            await server.engine.pool(call, from_handle=True)
    tokens = counted(server.engine)["prompt_tokens"]
    assert tokens > 4 and [(x["tenant"], x["input_tokens"]) for x in lines()] == [("a", tokens)]
