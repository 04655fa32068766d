"""Names for full blocks, made of everything that shaped their KV."""

from hashlib import sha256

from tokenloom.engine.frames import Ints


class BlockHashes:
    """One sequence's, computed as far as they are asked for."""

    def __init__(self, salt: str, block_size: int, tags: dict[int, bytes] | None = None) -> None:
        self._block_size, self._tags = block_size, tags
        self._chain = [sha256(b"salt:" + salt.encode()).digest()]

    def at(self, index: int, tokens: Ints) -> bytes:
        chain, size = self._chain, self._block_size
        while len(chain) <= index + 1:
            block = len(chain) - 1
            tag = self._tags.get(block, b"") if self._tags else b""
            own = tokens[block * size : (block + 1) * size]
            chain.append(sha256(chain[-1] + own.tobytes() + tag).digest())
        return chain[index + 1]
