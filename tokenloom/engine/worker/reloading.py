"""Replaces a running model's weights in place, so that its graphs stay valid."""

from dataclasses import replace
from pathlib import Path

import torch

from tokenloom.engine.checkpoint import Checkpoint, safetensors_in
from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.models.decoder import HEAD
from tokenloom.engine.models.loader import StoredWeights
from tokenloom.parallel.layers import Weights


class Reloader:
    """`used` names the tensors of all ranks."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, used: set[str]) -> None:
        self._checkpoint, self._weights, self._used = checkpoint, weights, used

    def check(self, path: str) -> None:
        """All that can be checked without changing anything."""
        try:
            self._open(path)
        except Exception as error:
            raise RequestError(
                "invalid_value", "path", f"cannot take these weights: {error}"
            ) from None

    def load(self, path: str) -> None:
        """A failure here may leave a mix of two models, and so stops the engine."""
        stored, gpu = self._open(path), self._weights.device.type == "cuda"
        if gpu:
            torch.cuda.synchronize()
        stored.load(self._weights)
        if gpu:
            torch.cuda.synchronize()

    def _open(self, path: str) -> StoredWeights:
        spec, config, folder = self._checkpoint.spec, self._checkpoint.config, Path(path)
        if not folder.is_dir():
            raise ConfigError(f"{quoted(path)} is not a folder on every worker's node")
        if (folder / "config.json").exists():
            new = Checkpoint.open(replace(config, model=path, revision=None), converted=True).spec
            old = vars(spec) | {"dtype": new.dtype}
            if changed := [name for name, value in vars(new).items() if value != old.get(name)]:
                raise ConfigError(f"its config.json gives another {' and '.join(changed)}")
        stored = StoredWeights(safetensors_in(folder), spec.names)
        if spec.tied:
            stored.tie(f"{spec.names.embedding}.weight", HEAD, keep_head=HEAD in self._used)
        stored.check(self._weights, self._used)
        return stored
