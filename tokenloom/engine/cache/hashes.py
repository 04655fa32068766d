"""Names for full blocks, made of everything that shaped their KV."""

from hashlib import sha256

from tokenloom.engine.frames import Ints


class BlockHashes:
    """One sequence's, computed as far as they are asked for."""

    def __init__(self, salt: str, block_size: int) -> None:
        self._block_size = block_size
        self._chain = [sha256(b"salt:" + salt.encode()).digest()]

    def at(self, index: int, tokens: Ints) -> bytes:
        chain, size = self._chain, self._block_size
        while len(chain) <= index + 1:
            start = (len(chain) - 1) * size
            chain.append(sha256(chain[-1] + tokens[start : start + size].tobytes()).digest())
        return chain[index + 1]
