"""Chat loads like those of agents, for any OpenAI-compatible server.

The model needs a real tokenizer and a chat template, and its weights may be random. The text comes
from Python's own help pages. It is the same on every run, so a second run of a load on one server
hits the prefix cache.
"""

import asyncio
import random
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import aiohttp

from tokenloom.bench.server import Server
from tokenloom.bench.timings import Timing, summarize
from tokenloom.bench.workloads import list_schema

Body = dict[str, Any]

CLIENTS = {"agent": 16, "plain": 64, "json": 64, "schemas": 64, "steady": 16}  # by load
INTERRUPTION_SECONDS = 0.7  # the least time from one of `steady`'s long prompts to the next
_AGENT_TURNS, _SHORT_CHATS = 8, 3  # the requests of each client


class ChatLoad:
    """The requests of one load. Each client sends its next one when the last has been answered.

    `agent` has conversations that share a long system prompt, and grow by a tool's result each
    turn. The others have short chats: as they are in `plain`, under one JSON schema in `json`,
    each under its own in `schemas`, and beside long prompts in `steady`.
    """

    def __init__(self, name: str) -> None:
        self.name, self._random = name, random.Random(name)
        self._system = self._message("system", 4000)

    def requests(self, client: int) -> Iterator[Body]:
        """Yield the bodies that one client sends."""
        return self._conversation() if self.name == "agent" else self._short_chats(client)

    def interruptions(self) -> Iterator[Body]:
        """Yield the long prompts that arrive while the clients run. They are not measured."""
        while self.name == "steady":
            yield _body([self._message("user", 5000)], 1)

    def _conversation(self) -> Iterator[Body]:
        history = [self._system]
        for _ in range(_AGENT_TURNS):
            history = [*history, self._message("user", 600)]
            yield _body(history, 100)
            history = [*history, self._message("assistant", 60)]

    def _short_chats(self, client: int) -> Iterator[Body]:
        for turn in range(_SHORT_CHATS):
            key = {"json": "name", "schemas": f"name_{client}_{turn}"}.get(self.name)
            yield _body([self._message("user", 120)], 128, list_schema(key) if key else None)

    def _message(self, role: str, words: int) -> dict[str, str]:
        """Return a random passage. A number opens it, so that no two share a prefix."""
        first = self._random.randrange(len(_words()) - words)
        passage = [str(self._random.random()), *_words()[first : first + words]]
        return {"role": role, "content": " ".join(passage)}


@cache
def _words() -> list[str]:
    from pydoc_data.topics import topics

    return [word for page in topics.values() for word in page.split()]


def _body(messages: list[dict[str, str]], tokens: int, schema: Body | None = None) -> Body:
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    if schema is None:
        return body | {"ignore_eos": True}
    named = {"name": "r", "schema": schema}
    return body | {"response_format": {"type": "json_schema", "json_schema": named}}


async def measure(server: Server, model: str, name: str, clients: int = 0) -> dict[str, Any]:
    """Run a load with this many clients, or else with its own number, and return its figures."""
    load, clients = ChatLoad(name), clients or CLIENTS[name]
    timings, prompt_tokens = list[Timing](), list[int]()

    async def client(number: int) -> None:
        for body in load.requests(number):
            timing, length = await _chat(server, http, model, body)
            timings.append(timing)
            prompt_tokens.append(length)

    async def interrupt() -> None:
        for body in load.interruptions():
            pause = asyncio.sleep(INTERRUPTION_SECONDS)
            await asyncio.gather(_chat(server, http, model, body), pause)

    async with server.session() as http:
        interrupting = asyncio.create_task(interrupt())
        try:
            await asyncio.gather(*map(client, range(clients)))
        finally:
            failure = None if interrupting.cancel() else interrupting.exception()
        if failure:  # Without its long prompts, the load would be an easier one.
            raise failure
    figures = summarize(timings, "lower")
    return {"load": name, "clients": clients, "longest_prompt": max(prompt_tokens), **figures}


async def _chat(
    server: Server, http: aiohttp.ClientSession, model: str, body: Body
) -> tuple[Timing, int]:
    """Stream one chat, and return its timing and the length of its prompt."""
    body = body | {"model": model, "stream_options": {"include_usage": True}}
    sent, chunks, usage = time.monotonic(), [], dict[str, int]()
    async for chunk in server.chunks(http, "chat/completions", body):
        usage = chunk.get("usage") or usage
        if any(map(_has_output, chunk["choices"])):
            chunks.append(time.monotonic())
    return Timing(sent, chunks, usage["completion_tokens"]), usage["prompt_tokens"]


def _has_output(choice: Body) -> bool:
    """Some servers send the role in a chunk of its own, which is not the first token."""
    delta = choice["delta"]
    if "role" not in delta or choice.get("finish_reason"):
        return True
    return any(value for name, value in delta.items() if name != "role")
