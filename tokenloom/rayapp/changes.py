"""Calls that change a model for good: they reach all of its replicas, and later ones too.

The replica that gets one applies it, which also checks it, and then leaves it on the board under a
topic. The others make what they have equal to the board, so the last change of a topic wins.
"""

import asyncio
import logging
import os
import secrets
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.rayapp.adapter_names import AdapterNames
from tokenloom.rayapp.board import Board
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.fleet import Fleet

logger = logging.getLogger("ray.serve")
_WEIGHTS, _LIMITS, _PROCESSORS = "update_weights", "set_limits", "set_logits_processors"
_OF_AN_ADAPTER = ("load_lora", "unload_lora")
CHANGES = frozenset({_WEIGHTS, _LIMITS, _PROCESSORS, *_OF_AN_ADAPTER})
_RECHECK_SECONDS = 5.0


@dataclass(frozen=True)
class Change:
    call: str
    arguments: dict[str, Any]
    answer: Any
    stamp: str = field(default_factory=lambda: secrets.token_hex(8))


class Changes:
    def __init__(
        self, engine: SocketEngine, board: Board, fleet: Fleet, adapters: AdapterNames
    ) -> None:
        self._engine, self._board, self._fleet = engine, board, fleet
        self._adapters, self._published = adapters, None
        self._topics = board.part("topics")
        self._applied: dict[str, Change] = {}  # by topic
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def under_way(self) -> bool:
        return any(lock.locked() for lock in self._locks.values())

    async def make(self, call: str, arguments: dict[str, Any]) -> Any:
        """Returns once every replica has it. A caller that leaves does not stop it halfway."""
        return await asyncio.shield(self._make(call, arguments))

    async def follow(self, topic: str) -> None:
        async with self._locks.setdefault(topic, asyncio.Lock()):
            await self._apply(topic, await self._topics.get(topic))

    def shaping(self, adapter: object) -> dict[str, Change]:
        """Those that the KV of a prompt depends on, for a prefill replica to `adopt`."""
        topics = _WEIGHTS, _adapter_topic(adapter)
        return {topic: self._applied[topic] for topic in topics if topic in self._applied}

    async def adopt(self, changes: dict[str, Change]) -> None:
        """Weights never go back: a decode replica that lags computes its own prompts."""
        for topic, change in changes.items():
            async with self._locks.setdefault(topic, asyncio.Lock()):
                last = self._applied.get(topic)
                if not (last and topic == _WEIGHTS and last.answer >= change.answer):
                    await self._apply(topic, change)

    async def catch_up(self, starting: bool) -> None:
        for topic in await self._topics.names():
            try:
                await self.follow(topic)
            except RequestError as error:
                message = f"this replica cannot do as the others have ({topic}): {error}"
                if starting and topic == _WEIGHTS:  # it would answer with another model
                    raise ConfigError(message) from None
                logger.error("%s", message)
        await self._publish_adapters()

    async def keep_up(self) -> None:
        """For a change that was made while this replica could not be reached."""
        seen = None
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            try:
                if (latest := await self._board.get("latest")) != seen:
                    await self.catch_up(starting=False)
                    seen = latest
                await self._publish_adapters()  # `lora_dir` may have gained one
            except Exception:
                logger.exception("the model's changes could not be read")

    async def note_user_config(self, user_config: Any) -> None:
        """A new one takes the place of what `set_limits` has set."""
        if await self._board.get("user_config") != (text := repr(user_config)):
            await self._topics.remove(_LIMITS)
            await self._board.put("user_config", text)

    async def _apply(self, topic: str, change: Change | None) -> None:
        if change is None or (
            topic in self._applied and self._applied[topic].stamp == change.stamp
        ):
            return
        self._applied[topic] = change  # what fails once would fail again
        answer = await self._engine.control(change.call, **change.arguments)
        if change.call == _WEIGHTS and answer != change.answer:  # it has skipped some
            await self._engine.ask("set_weights_version", change.answer)

    async def _make(self, call: str, arguments: dict[str, Any]) -> Any:
        named = call in _OF_AN_ADAPTER and isinstance(arguments["name"], str)
        topic = _adapter_topic(arguments["name"]) if named else call
        async with self._locks.setdefault(topic, asyncio.Lock()):
            answer = await self._engine.control(call, **arguments)
            earlier: Change | None = await self._topics.get(topic)
            change = Change(call, _lasting(call, arguments, earlier), answer)
            self._applied[topic] = change
            await self._topics.put(topic, change)
            await self._board.put("latest", change.stamp)
        answers = await self._fleet.each("follow", {"topic": topic})
        await self._publish_adapters(always=True)  # only now does it work on any replica
        for replica, error in answers.items():
            if isinstance(error, RequestError):
                message = f"{call} was done, but not by replica {replica}: {error.message}"
                raise RequestError(error.code, error.field, message)
        return answer

    async def _publish_adapters(self, always: bool = False) -> None:
        if (names := await self._engine.control("list_loras")) != self._published or always:
            await self._adapters.publish(names)
            self._published = names


def _adapter_topic(name: object) -> str:
    return f"the adapter {name!a}"


def _lasting(call: str, arguments: dict[str, Any], earlier: Change | None) -> dict[str, Any]:
    """Arguments that have the same effect on a replica that has missed the earlier calls."""
    if call == _WEIGHTS:
        return {"path": os.path.abspath(os.path.expanduser(arguments["path"]))}
    if call in _OF_AN_ADAPTER:
        return arguments
    given = {k: v for k, v in arguments.items() if v is not None or k == "batched"}
    return (earlier.arguments if earlier else {}) | given
