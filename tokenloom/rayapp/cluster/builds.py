"""Names a model's *build*, so that a deploy replaces only the replicas of models that changed.

Serve gives every deployment a new version whenever anything in the application's arguments changes,
and at each `serve.run`. A model behind a gateway gets a digest of its own settings instead.
"""

import dataclasses
import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ray import cloudpickle

from tokenloom.engine.config import speculation_of
from tokenloom.engine.models.files.buckets import MODEL_SUFFIXES
from tokenloom.rayapp.cluster.ray_internals import ServeState
from tokenloom.rayapp.config import DeploymentConfig


def with_stable_build(model: DeploymentConfig) -> DeploymentConfig:
    """Return the model with a build that changes with its settings, its files and our code."""
    parts = _with_build(model, ""), _file_stamps(model), _source_digest()
    text = json.dumps(parts, default=_as_json, sort_keys=True)
    return _with_build(model, hashlib.sha256(text.encode()).hexdigest()[:16])


async def as_deployed(model: DeploymentConfig, state: ServeState) -> DeploymentConfig:
    """Add to a build when its deployment was made, so that none inherits a deleted one's state."""
    created = await state.creation_time(model.serves or model.deployment)
    return _with_build(model, f"{model.build}-{created}")


def _with_build(model: DeploymentConfig, build: str) -> DeploymentConfig:
    prefill = model.prefill and _with_build(model.prefill, build)
    return dataclasses.replace(model, build=build, prefill=prefill)


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()  # such as a logits processor


def _file_stamps(model: DeploymentConfig) -> list[tuple[str, int, int]]:
    """Return the size and time of each of the model's files that this process can see."""
    config, speculation = model.config, speculation_of(model.config)
    draft = speculation.model if speculation else None
    names = config.model, config.tokenizer, config.chat_template, draft
    stamps = []
    for name in filter(None, (*names, *(config.loras or {}).values())):
        with suppress(OSError, ValueError, RuntimeError):  # It is a name, a URL or a template.
            path = Path(str(name)).expanduser()  # A replica refuses a path that is not text.
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file == path or file.name.endswith(MODEL_SUFFIXES):
                    stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return stamps


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
