"""What a model's replicas leave for each other and for gateways, in Ray's own store.

It needs no process, and so it is still there when the model has no replica.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import cloudpickle
from ray.experimental import internal_kv

_SPACE = b"tokenloom"


@dataclass(frozen=True)
class Member:
    """A replica, from when its engine runs until it has drained."""

    id: str
    url: str  # of its side door
    secret: str = field(repr=False)
    actor: str
    edition: str  # of the deployment: new arguments make a new one


class Board:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    @classmethod
    def of(cls, application: str, deployment: str) -> "Board":
        return cls(f"{application}#{deployment}#")  # Serve allows no # in either

    def part(self, name: str) -> "Board":
        return Board(f"{self._prefix}{name}/")

    async def put(self, name: str, value: Any) -> None:
        data = cloudpickle.dumps(value)
        await asyncio.to_thread(
            internal_kv._internal_kv_put, self._key(name), data, namespace=_SPACE
        )

    async def get(self, name: str) -> Any:
        """None if there is none."""
        return await asyncio.to_thread(self._get, name)

    async def remove(self, name: str) -> None:
        await asyncio.to_thread(internal_kv._internal_kv_del, self._key(name), namespace=_SPACE)

    async def names(self) -> list[str]:
        return await asyncio.to_thread(self._names)

    async def values(self) -> list[Any]:
        found = await asyncio.to_thread(lambda: [self._get(name) for name in self._names()])
        return [value for value in found if value is not None]

    def _key(self, name: str) -> bytes:
        return (self._prefix + name).encode()

    def _get(self, name: str) -> Any:
        data = internal_kv._internal_kv_get(self._key(name), namespace=_SPACE)
        return None if data is None else cloudpickle.loads(data)

    def _names(self) -> list[str]:
        keys = internal_kv._internal_kv_list(self._key(""), namespace=_SPACE)
        return sorted(key.decode().removeprefix(self._prefix) for key in keys)


class Members:
    def __init__(self, board: Board) -> None:
        self._board, self._editions = board.part("members"), board.part("editions")

    async def all(self) -> list[Member]:
        return await self._board.values()

    async def join(self, member: Member) -> None:
        """It also clears away what earlier deployments have left."""
        await self._board.put(member.id, member)
        names = await self._editions.names()
        live = {one.edition for one in await self.all() if not await self.has_gone(one)}
        for name in names:
            if name.partition("/")[0] not in live:
                await self._editions.remove(name)

    async def remove(self, member: Member) -> None:
        await self._board.remove(member.id)

    async def has_gone(self, member: Member) -> bool:
        """If so it is removed, which one that was killed could not see to."""
        try:
            await asyncio.to_thread(ray.get_actor, member.actor, "serve")
        except ValueError:
            await self.remove(member)
            return True
        return False
