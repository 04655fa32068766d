"""Builds the answers of control calls, and merges the answers of a model's replicas into one."""

from typing import Any

from tokenloom.engine.config import served_names, speculation_of, world_size
from tokenloom.engine.messages import WorkerInfo
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.transformers_backend.spec import TransformersSpec
from tokenloom.parallel.shards import vocabulary_rows

# These statistics are the same on each replica, or make no sense as a sum.
_NOT_SUMMED = frozenset(
    {"block_size", "snapshot_size_blocks", "bounds", "max_model_len", "start_seconds"}
)
# These are counts by the names of tenants and models, which may be those of any statistic.
_COUNTS_BY_NAME = "tenants", "tenant_http", "http"


def answers_by_replica(answers: dict[str, Any]) -> dict[str, Any]:
    """Keep each replica's answer apart, under its id."""
    return {"replicas": answers}


def concatenate_records(answers: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Put the records of all replicas in one list, each marked with its replica's id."""
    return [record | {"replica": at} for at, records in answers.items() for record in records]


def sum_stats(answers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Add up the `stats` of all replicas, and keep each one's own under `replicas`."""
    if not answers:
        return {"iteration": 0, "waiting": 0, "running": 0, "paused": 0, "replicas": {}}
    total: dict[str, Any] = _sum("", list(answers.values()))
    total["weights_version"] = min(stats["weights_version"] for stats in answers.values())
    return total | answers_by_replica(answers)


def _sum(name: str, values: list[Any]) -> Any:
    values = [value for value in values if value is not None]
    if not values:
        return None
    first = values[0]
    if name in _NOT_SUMMED or isinstance(first, str | bool):
        return first
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        if name in _COUNTS_BY_NAME:
            return {key: _sum(name, [value.get(key) for value in values]) for key in keys}
        total = {key: _sum(key, [value.get(key) for value in values]) for key in keys}
        if "hit_rate" in total:  # A rate is computed from the summed counts.
            reused, missed = total["reused_blocks"], total["missed_blocks"]
            total["hit_rate"] = reused / max(reused + missed, 1)
        return total
    if isinstance(first, list):  # These are a histogram's counts.
        return [_sum(name, list(column)) for column in zip(*values, strict=False)]
    return sum(values)


def described(checkpoint: Checkpoint, info: WorkerInfo) -> dict[str, Any]:
    """Return the part of `info()` that is fixed once the engine has started."""
    config, spec, stored = checkpoint.config, checkpoint.spec, checkpoint.quantization
    sizes = "vocab_size", "hidden_size", "inner_size", "query_heads", "kv_heads", "head_dim"
    stages = [[layers.start, layers.stop] for layers in spec.layers_by_stage(config.pp)]
    kinds = {"attention": "mixer", "cross_attention": "cross_attention", "mlp": "feed_forward"}
    parts = (
        f"layers.{index}.{kind}"
        for index, layer in enumerate(spec.layers)
        for kind, module in kinds.items()
        if getattr(layer, module)
    )
    encoder = spec.encoder and {
        "layers": len(spec.encoder.windows),
        "features": spec.encoder.features,
        "max_len": info.max_encoder_len,
        "max_num_tokens": info.max_encoder_tokens,
    }
    native = not isinstance(spec, TransformersSpec)
    tensors = {name: _tensor(spec.hidden_size) for name in ("embedding", *parts) if native}
    return {
        "model": {
            "name": served_names(config)[0],
            "dtype": info.dtype,
            "quantization": stored.name if stored else config.quantization,
            "load_format": config.load_format,
            "model_impl": "native" if native else "transformers",
            "kv_cache_dtype": "fp8" if config.kv_cache_dtype == "fp8" else info.dtype,
            "layers": spec.num_layers,
            **{name: getattr(spec, name) for name in sizes},
            "windows": list(spec.windows),
        },
        "encoder": encoder,
        "world": {
            "tp": config.tp,
            "pp": config.pp,
            "size": world_size(config),
            "device": info.device,
            "layers_by_stage": stages,
        },
        "policy": config.policy,
        "chunking": config.chunking,
        "max_batch_size": info.max_batch_size,
        "max_num_tokens": info.max_num_tokens,
        "max_input_len": info.max_encoder_len or info.max_model_len - 1,
        "max_model_len": info.max_model_len,
        "hidden_size": spec.hidden_size,
        "padded_vocab_size": vocabulary_rows(spec.vocab_size, config.tp) * config.tp,
        "speculation": (speculation := speculation_of(config)) and speculation.method,
        "micro_batches": config.pp,
        "logits_dtype": "float32",
        "tensors": tensors | {"logits": _tensor(spec.vocab_size)},
        "capabilities": {"guided": True, "generation_logits": True, "fast_logits": False},
    }


def _tensor(width: int) -> dict[str, Any]:
    return {"shape": [-1, width], "dtype": "float32"}


def profile_report(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the timings of the pipeline stages into one table and one trace."""
    milliseconds = {name: spent for stage in stages for name, spent in stage["spans"].items()}
    steps, total = stages[0]["steps"], sum(milliseconds.values())
    lines = [f"{'':24}{'ms':>12}{'ms a step':>12}{'share':>8}"]
    lines += [
        f"{name:24}{spent:12.3f}{spent / steps:12.4f}{spent / (total or 1):8.1%}"
        for name, spent in milliseconds.items()
    ]
    events = [event for index, stage in enumerate(stages) for event in _events(index, stage)]
    return {
        "steps": steps,
        "milliseconds": milliseconds,
        "table": "\n".join(lines),
        "trace": {"traceEvents": events, "displayTimeUnit": "ms"},
    }


def _events(index: int, stage: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a stage's Chrome trace events. A step starts at its launch, or when the last ends."""
    track = {"pid": index, "tid": 0}
    events = [{"ph": "M", "name": "process_name", "args": {"name": f"stage {index}"}, **track}]
    clock = 0.0
    for number, began, spans in stage["trace"]:
        clock = max(clock, began * 1e6)
        for name, spent in spans:
            when = {"ts": clock, "dur": spent * 1e3, "args": {"iteration": number}}
            events.append({"ph": "X", "name": name, **when, **track})
            clock += spent * 1e3 + 1  # Perfetto drops slices that overlap by a rounding error
    return events
