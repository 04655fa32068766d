"""The fake worker's encoder. It writes to the same cells as the decoder, so a clash shows."""


class FakeEncoder:
    def __init__(self, worker):
        self._worker, self._inputs = worker, {}  # by slot: its blocks, and what they must hold

    def join(self, joins):
        for join in joins:
            if cross := join.cross:  # a test's inputs are told apart by their lengths
                assert len(cross.blocks) == -(-cross.length // self._worker.info.block_size)
                self._inputs[join.slot] = cross
                if cross.content is not None:
                    self._worker.cells.update(self._cells(cross))

    def attend(self, slot):
        """Gives the blocks that it reads."""
        if (cross := self._inputs.get(slot)) is None:
            return set()
        assert self._cells(cross).items() <= self._worker.cells.items()
        return {(0, block) for block in cross.blocks}

    def _cells(self, cross):
        size, version = self._worker.info.block_size, self._worker.version
        return {
            (0, cross.blocks[place // size], place % size): (version, cross.length, place)
            for place in range(cross.length)
        }
