"""Agents' own libraries run a streamed tool loop against a real model, through a gateway.

The model answers only once its call and the tool's result have come back as history. The slow tests
need the `agents` extra.
"""

import asyncio
import json
import os
from importlib.util import find_spec

import anthropic
import openai
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from tests.support.scripted import MINUTES, TIMER
from tests.support.servers import fetch
from tests.support.serving.agents import ANSWER, RESULT, THOUGHT, strictly, write_tool_user

pytestmark = pytest.mark.ray
NAME, KEY, CONTEXT = "agent", "sesame", 2048
QUESTION = "Set a timer for seven minutes."
TOO_LONG = [{"role": "user", "content": "a" * CONTEXT}]
# No library reports anything, or fetches a price list.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}  # fmt: skip


@pytest.fixture(scope="module")
def url(cluster, tmp_path_factory):
    from ray import serve

    from tokenloom.rayapp import build_app

    settings = {
        "model": str(write_tool_user(tmp_path_factory.mktemp(NAME))), "device": "cpu",
        "served_model_name": ["tool-user", NAME], "router": "prefix", "api_key": KEY,
        "max_model_len": CONTEXT, "kv_cache_tokens": 4 * CONTEXT, "max_batch_size": 4,
        "reasoning_parser": "qwen3", "allowed_origins": ["https://chat.example"],
    }  # fmt: skip
    serve.run(build_app(settings), name="agents", route_prefix="/agents")
    yield f"{cluster}/agents"
    serve.delete("agents")


@pytest.fixture
def set_timer(url, monkeypatch):
    """The tool, with the clients pointed at the server. The test must have it called once."""
    for name, base in ("OPENAI", f"{url}/v1"), ("ANTHROPIC", url):
        monkeypatch.setenv(f"{name}_BASE_URL", base)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    calls = []

    def set_timer(minutes: int) -> str:
        """Set a timer."""
        calls.append(minutes)
        return RESULT

    yield set_timer
    assert calls == [7]


def needs(package):
    """Skip before the fixtures are made, since `set_timer` fails if it is never called."""
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


def asked():
    return [{"role": "user", "content": QUESTION}]


def test_openais_sdk_with_chat_completions(set_timer):
    def turn():
        with client.chat.completions.stream(model=NAME, messages=messages, tools=[tool]) as stream:
            for event in stream:
                if event.type == "chunk":
                    strictly(ChatCompletionChunk, event.chunk.to_dict())
            return stream.get_final_completion().choices[0].message

    tool, messages = {"type": "function", "function": TIMER["function"] | {"strict": True}}, asked()
    with openai.OpenAI() as client:
        (call,) = (message := turn()).tool_calls
        result = set_timer(**call.function.parsed_arguments)
        messages += message, {"role": "tool", "tool_call_id": call.id, "content": result}
        assert (message.reasoning, turn().content) == (THOUGHT, ANSWER)


def test_openais_sdk_with_responses(set_timer):
    def turn():
        events = list(client.responses.create(model=NAME, input=items, tools=[tool], stream=True))
        for event in events:
            strictly(ResponseStreamEvent, event.to_dict())
        return events[-1].response

    tool, items = {"type": "function", **TIMER["function"]}, asked()
    with openai.OpenAI() as client:
        thought, call = (first := turn()).output
        result = set_timer(**json.loads(call.arguments))
        items += (
            *first.output,
            {"type": "function_call_output", "call_id": call.call_id, "output": result},
        )
        second = turn()
    assert (thought.content[0].text, second.output_text) == (THOUGHT, ANSWER)
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_anthropics_sdk(set_timer):
    def turn():
        for event in client.messages.create(**fields, max_tokens=99, stream=True):
            strictly(RawMessageStreamEvent, event.to_dict())
        with client.messages.stream(**fields, max_tokens=99) as stream:
            return stream.get_final_message()

    tools, messages = [{"name": "set_timer", "input_schema": MINUTES}], asked()
    fields = {"model": NAME, "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
    with anthropic.Anthropic() as client:
        thought, call = (first := turn()).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": set_timer(**call.input)}
        messages += first.to_param(), {"role": "user", "content": [result]}
        second, counted = turn(), client.messages.count_tokens(**fields)
    assert (thought.thinking, first.stop_reason) == (THOUGHT, "tool_use")
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_a_page_of_an_allowed_origin_can_list_the_models(url):
    headers = {"origin": "https://chat.example"}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, default_headers=headers) as client:
        reply = client.models.with_raw_response.list()
    assert reply.headers["access-control-allow-origin"] == headers["origin"]
    listed = [(model.id, model.max_model_len) for model in reply.parse()]
    assert listed == [("tool-user", CONTEXT), (NAME, CONTEXT)]
    assert fetch(f"{url}/v1/messages", {})[1]["error"]["type"] == "authentication_error"


@pytest.mark.slow
@needs("agents")
def test_the_openai_agents_sdk_at_its_defaults(set_timer):
    import agents

    async def run():
        agent = agents.Agent("Helper", model=NAME, tools=[agents.function_tool(set_timer)])
        result = agents.Runner.run_streamed(agent, QUESTION)
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        return result, "".join(e.delta for e in raw if e.type == "response.output_text.delta")

    result, streamed = asyncio.run(run())
    assert result.final_output == streamed == ANSWER


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
@needs("pydantic_ai")
def test_pydantic_ai(set_timer, provider):
    import pydantic_ai

    async def run():
        agent = pydantic_ai.Agent(f"{provider}:{NAME}", tools=[set_timer])
        async with agent.run_stream(QUESTION) as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    assert asyncio.run(run()) == ANSWER


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "options"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {})],
)
@needs("langchain")
def test_langchain_runs_a_loop_and_recognises_an_overflow(set_timer, provider, options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model
    from langchain_core.exceptions import ContextOverflowError

    model = init_chat_model(f"{provider}:{NAME}", **options)
    stream = create_agent(model, [set_timer]).stream({"messages": asked()}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in stream if chunk.type == "AIMessageChunk") == ANSWER
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG))


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "openai/responses", "anthropic"])
@needs("litellm")
def test_litellm_runs_a_loop_and_recognises_an_overflow(url, set_timer, provider):
    import litellm

    def turn(messages):
        base = url if provider == "anthropic" else f"{url}/v1"
        chunks = litellm.completion(
            f"{provider}/{NAME}", messages, tools=[TIMER], stream=True, api_base=base, api_key=KEY
        )
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    (call,) = (message := turn(asked())).tool_calls
    result = set_timer(**json.loads(call.function.arguments))
    history = [*asked(), message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert turn(history).content == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        turn(TOO_LONG)
