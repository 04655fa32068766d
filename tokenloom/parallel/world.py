"""Where a rank stands among those that run one model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorldConfig:
    """Consecutive ranks form a tensor group, and each tensor group is a pipeline stage."""

    tp: int = 1
    pp: int = 1
    rank: int = 0

    @property
    def size(self) -> int:
        return self.tp * self.pp

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tp

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def samples(self) -> bool:
        """Every rank of the last stage draws, and all draw the same."""
        return self.stage == self.pp - 1

    @property
    def reports(self) -> bool:
        """One of them tells the scheduler."""
        return self.samples and self.tensor_rank == 0
