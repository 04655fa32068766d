"""The real front end and HTTP app, before a scheduler that plays a script in place of a model."""

import asyncio
import functools
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import llguidance
import numpy as np
import openai

from tests.support.checkpoints import TEMPLATE, byte_tokenizer
from tokenloom import Config, Request
from tokenloom.engine.errors import NOT_FINITE
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.frontend.input_processor import InputProcessor
from tokenloom.engine.messages import (
    CODEC,
    Cancel,
    ControlAnswer,
    EngineOutputs,
    EngineRequest,
    PromptChunkOutput,
    SequenceUpdate,
    WorkerInfo,
)
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.sampling.requests import GrammarPayload
from tokenloom.engine.text.grammar.compiler import build_vocabulary
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.rayapp.http.app import build_http_app

END, VOCAB, CONTEXT, WIDTH = 1, 272, 2048, 8
FAULT = -2  # In a script, this ends the sample as a replica that stops does.
INCOMPLETE = -3  # And this one as a replica whose weights are not whole does.
GRAMMARS = []  # by the number of their preparation
HI = [{"role": "user", "content": "Hi"}]
MINUTES = {
    "type": "object",
    "properties": {"minutes": {"type": "integer"}},
    "required": ["minutes"],
}
TIMER = {"type": "function", "function": {"name": "set_timer", "parameters": MINUTES}}
CLOCK = {"type": "function", "function": {"name": "now", "description": "Tells the time."}}
MARKERS = [
    "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
    "<think>", "</think>",
]  # fmt: skip


def _with_tools(call):
    return (
        "{{ bos_token }}{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set name = c.function.name %}"
        "{% set arguments = c.function.arguments | tojson %}" + call + "{% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{{ opening }}{% endif %}"
    )


TEMPLATES = {
    "plain": TEMPLATE,
    "hermes": _with_tools(
        '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments }}}\n</tool_call>'
    ),
    "llama": _with_tools('{# ipython #}{"name": "{{ name }}", "parameters": {{ arguments }}}'),
    "mistral": _with_tools('[TOOL_CALLS][{"name": "{{ name }}", "arguments": {{ arguments }}}]'),
    "mistral-args": _with_tools("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}"),
}


@functools.cache
def model(template="plain", markers="special", **settings):
    return Model(TEMPLATES.get(template, template), markers, settings)


class Model:
    """Its tokens are bytes. `markers` are `special` tokens, other `added` ones, or `spelled`."""

    def __init__(self, template, markers, settings):
        self.reference = byte_tokenizer()
        self.reference.chat_template = template
        tokens = settings.pop("tokens", MARKERS)  # at most 13
        if markers != "spelled":
            self.reference.add_tokens([*tokens], special_tokens=markers == "special")
        ends = settings.pop("ends", END)
        if ends == -1:  # The model has no end token at all.
            self.reference.eos_token = None
        with tempfile.TemporaryDirectory() as folder:
            self.reference.save_pretrained(folder)
            config = Config(folder, **settings)
            # No model runs.
            spec = SimpleNamespace(
                vision=None, encoder=None, media_feature_size=WIDTH, bidirectional_images=False
            )
            checkpoint = Checkpoint(config, Path(folder), spec, {"eos_token_id": ends})
            self.tokenizer = Tokenizer(checkpoint)
        info = WorkerInfo("cpu", "float32", VOCAB, CONTEXT, 8, 64, 16, 1024, [0], 1, {}, {}, WIDTH)
        self.input_processor = InputProcessor(checkpoint, self.tokenizer, info)

    def ids(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    def process(self, **fields):
        fields = fields if "prompt" in fields else {"messages": HI} | fields
        return self.input_processor.process(Request(**fields), False)

    def request(self, **fields):
        return self.process(**fields).engine_request

    def grammar(self, **fields):
        payload = self.process(**fields).payload
        return _grammar_text(payload)

    def prompt(self, **fields):
        return self.reference.decode(self.request(**fields).prompt.tolist())

    @functools.cached_property
    def _vocabulary(self):
        return build_vocabulary(self.tokenizer.backend_json(), VOCAB, self.input_processor.end_ids)

    def allows(self, grammar, text):
        """Whether each token of the text, and then the end token, is in its step's mask."""
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        tokens = self.ids(text) if isinstance(text, str) else text
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*tokens, END]
        )

    def walk(self, job, seed=0, start=()):
        """Random tokens under the job's grammar, with a liking for those that close things."""
        matcher = llguidance.LLMatcher(
            self._vocabulary, GRAMMARS[job.sampling.payload], log_level=0
        )
        random, tokens, weights = np.random.default_rng(seed), [*start], np.ones(VOCAB)
        assert matcher.consume_tokens(tokens)
        weights[[END, *self.ids('"}],'), *range(259, VOCAB)]] = 40
        while tokens[-1:] != [END]:
            odds = weights * (np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
            tokens.append(int(random.choice(VOCAB, p=odds / odds.sum())))
            assert matcher.consume_token(tokens[-1])
        return tokens

    def says(self, text):
        return lambda job: [*self.ids(text), END]


def _grammar_text(payload):
    grammar = payload and payload.get(GrammarPayload)
    return grammar and grammar.text


def _deliver(payload):
    GRAMMARS.append(_grammar_text(payload))
    return len(GRAMMARS) - 1


class Scheduler:
    """The engine's transport. `script(job)` gives a sample's tokens; -1 fails and None waits."""

    def __init__(self, model, script, step):
        self.engine = AsyncLLM("tiny", model.tokenizer, model.input_processor, _deliver)
        self.engine.transport.connection_made(self)
        self.jobs, self.live, self.weights_version = [], {}, 0
        self._script, self._step = script, step

    def abort(self):
        self.live.clear()

    def is_closing(self):
        return False

    def write(self, data):
        for command in CODEC.take_frames(bytearray(data)):
            if isinstance(command, EngineRequest):
                self.jobs.append(command)
                for key in range(command.key, command.key + command.samples):
                    self.live[key] = asyncio.create_task(self._play(command, key))
            elif isinstance(command, Cancel):
                asyncio.get_running_loop().call_soon(self._cancel, command.key)
            elif command.name == "release_cache":
                pins = [job.cache_options.pin for job in self.jobs if job.cache_options]
                self._send(
                    answers=[
                        ControlAnswer(command.number, command.name, command.arguments[0] in pins)
                    ]
                )
            else:
                self._send(
                    answers=[
                        ControlAnswer(command.number, command.name, {"running": len(self.live)})
                    ]
                )

    def _cancel(self, key):
        if key in self.live:
            self.live.pop(key).cancel()
            self._report(key, [], "cancelled")

    async def _play(self, job, key):
        tokens, reason, stop = [], "length", None
        if (scoring := job.sampling.scoring) and key == job.key:
            own = job.prompt[scoring.start :].tolist()
            scores = [(-2.0, [END], [-1.0])] * (len(own) - 1)
            part = PromptChunkOutput(0, len(own), scores, None, np.ones(WIDTH, np.float32))
            self._send(extras=[(key, "prompt", part)])
        room = job.max_length - len(job.prompt)
        earlier = len(job.resumed[key - job.key]) if job.resumed else 0
        for token in self._script(job)[earlier:room]:
            if token is None:
                await asyncio.Event().wait()
            if code := {FAULT: "engine_stopped", INCOMPLETE: "weights_incomplete"}.get(token):
                del self.live[key]
                return self._report(key, tokens, "error", error=(code, "it stops"))
            if token == -1:
                reason = "error"
                break
            tokens.append(token)
            if job.sampling.logprobs is not None:
                self._send(extras=[(key, "logprobs", (-0.5, [token], [-0.5]))])
            if "hidden_states" in job.sampling.returns:
                self._send(extras=[(key, "hidden_states", np.ones(WIDTH, np.float32))])
            if [token] in job.stops:
                reason, stop = "stop", job.stops.index([token])
                break
            if job.streamed and len(tokens) == self._step and room > 1:
                self._report(key, tokens, None)
                tokens = []
                for _ in range(3):  # so that the reader takes each step apart
                    await asyncio.sleep(0)
        del self.live[key]
        self._report(key, tokens, reason, stop)

    def _report(self, key, tokens, reason, stop=None, error=NOT_FINITE):
        self._send(
            reports=[
                SequenceUpdate(
                    key,
                    tokens,
                    reason,
                    stop,
                    1,
                    2,
                    1,
                    1,
                    0,
                    0,
                    error if reason == "error" else None,
                    self.weights_version,
                )
            ]
        )

    def _send(self, extras=(), reports=(), answers=()):
        self.engine.transport.data_received(
            CODEC.frame(EngineOutputs([], [], extras, reports, answers))
        )


def outputs(model, script, step=None, **fields):
    """One sample's outputs: the whole one, or a stream's at `step` tokens a time."""

    async def run():
        engine = Scheduler(model, script, step or 1).engine
        async with engine.run(Request(**{"messages": HI} | fields), bool(step)) as results:
            return [result async for result in results]

    results = asyncio.run(run())
    assert results[-1].state == "FINISHED"
    return [output for result in results for output in result.outputs]


@asynccontextmanager
async def serving(model, script, step=1):
    """Gives the scheduler, with `app`, a plain `http` client, and `openai`'s."""
    server = Scheduler(model, script, step)
    server.app = build_http_app(server.engine)
    transport = httpx2.ASGITransport(server.app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://test") as server.http:
        server.openai = openai.AsyncOpenAI(
            base_url="http://test/v1", api_key="none", max_retries=0, http_client=server.http
        )
        yield server


def in_a_loop(test):
    """Runs an async test."""
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))
