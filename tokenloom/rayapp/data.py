"""A stage for Ray Data's `map_batches`, in which each actor runs an `LLM`.

Ray Data gives an actor one block at a time unless it is told otherwise, and a plain function one
batch of that block at a time. The engine would then run empty at the end of each batch. So the
stage takes several blocks at once and is a coroutine, of which Ray runs four for each block.
"""

import asyncio
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
from ray.data import ActorPoolStrategy

from tokenloom.engine.config import Config, checked_config, world_size
from tokenloom.engine.errors import ConfigError, RequestError, invalid
from tokenloom.engine.frontend.input_processor import validate_request
from tokenloom.engine.llm import LLM, refused
from tokenloom.engine.python_values import builtin
from tokenloom.engine.request import FIELDS, python_request, unknown_field
from tokenloom.engine.results import Output, Result
from tokenloom.engine.validation import integer
from tokenloom.rayapp.cluster.placement import Cluster

BATCH_ROWS = 512
_BLOCKS_AT_ONCE, _BATCHES_OF_A_BLOCK = 8, 4
_INPUT_THREADS = 8  # They tokenize, and fetch media.
_RETRY_SECONDS = 0.05
_INPUTS = {"prompt", "messages", "encoder_input", "encoder_features", "media"}  # A row needs one.
# Only an engine can check these fields, and no prompt makes a wrong one right.
_ENGINE_CHECKED = "lora", "prefix_name", "logits_processor", "structured_outputs", "returns"
_TEXT, _COUNT = pa.string(), pa.int64()
_TOOL_CALL = pa.struct({"id": _TEXT, "name": _TEXT, "arguments": _TEXT})
_OUTPUT = pa.struct({
    "text": _TEXT, "token_ids": pa.list_(pa.int32()), "finish_reason": _TEXT, "reasoning": _TEXT,
    "tool_calls": pa.list_(_TOOL_CALL), "logprobs": pa.list_(pa.float32()),
})  # fmt: skip
# The types are fixed, so that a block of nothing but errors has the same schema as any other.
_RESULT = pa.schema({
    "generated_text": _TEXT, "outputs": pa.list_(_OUTPUT), "input_tokens": _COUNT,
    "output_tokens": _COUNT, "error": pa.struct({"code": _TEXT, "field": _TEXT, "message": _TEXT}),
})  # fmt: skip

Extract = Callable[[Result], Any]


def generation_stage(
    model: str | os.PathLike[str] | Config,
    *,
    fields: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    extract: Mapping[str, Extract] | None = None,
    output_prefix: str = "",
    actors: int = 1,
    **settings: Any,
) -> dict[str, Any]:
    """Return the arguments of `Dataset.map_batches` that run each row as a request.

    `columns` names the column of each request field; by default, columns named like a field are
    used. `fields` fill in what a row leaves open. `extract` adds a column for each function.
    """
    config, fields, extract = checked_config(model, **settings), dict(fields or {}), extract or {}
    if world_size(config) > 1:
        raise ConfigError(
            f"a Ray Data stage runs a model on one device, not with tp={config.tp} and "
            f"pp={config.pp}; serve it with build_app, and call its handle from the stage"
        )
    validate_request(python_request({}, fields))
    if "request_id" in fields:
        raise ConfigError("fields would give all rows one request_id; leave it out")
    if not isinstance(columns, Mapping | None):
        raise invalid("columns", columns, "a column's name by field, as in {'prompt': 'question'}")
    if not (isinstance(extract, Mapping) and all(map(callable, extract.values()))):
        raise invalid("extract", extract, "a function of the Result by column name")
    for name in (columns or {}).keys() - FIELDS:
        raise unknown_field(name)
    for name in extract.keys() & _RESULT.names:
        raise ConfigError(f"extract names {name!r}, which the stage writes itself; rename it")
    if config.device == "auto":
        cluster = Cluster.current()
        device = "cuda" if cluster.has_gpu or cluster.can_add_gpus else "cpu"
        config = checked_config(config, device=device)
    return {
        "fn": Generate,
        "fn_constructor_args": (config, fields, columns, extract, output_prefix),
        "batch_size": BATCH_ROWS,
        "batch_format": "pyarrow",
        "num_gpus": int(config.device == "cuda"),
        "compute": ActorPoolStrategy(
            size=integer(1, 1 << 16)("actors", actors),
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,  # More would wait while others idle.
        ),
    }


class Generate:
    """Runs the rows of all its batches in one engine, and adds their results as columns."""

    def __init__(
        self,
        config: Config,
        fields: dict[str, Any],
        columns: Mapping[str, str] | None,
        extract: Mapping[str, Extract],
        output_prefix: str,
    ) -> None:
        self._fields, self._columns, self._extract = fields, columns, extract
        self._added = {name: output_prefix + name for name in (*_RESULT.names, *extract)}
        self._llm = LLM(config)
        if self._llm.info()["pooling"]:
            raise ConfigError(f"{config.model!r} does not generate; call LLM.embed from a stage")
        self._check_fields()
        # Ray blocks the event loop while its output waits, so all work is done on threads.
        self._batch_threads = ThreadPoolExecutor(_BLOCKS_AT_ONCE * _BATCHES_OF_A_BLOCK)
        self._input_threads = ThreadPoolExecutor(_INPUT_THREADS)
        self._submitting, self._columns_fit = threading.Lock(), False

    async def __call__(self, batch: pa.Table) -> pa.Table:
        return await asyncio.wrap_future(self._batch_threads.submit(self._run, batch))

    def _check_fields(self) -> None:
        """Raise now for an entry of `fields` that this engine would refuse in every row."""
        for name in self._fields.keys() & _ENGINE_CHECKED:
            try:
                self._llm.submit([0], warmup=True, **{name: self._fields[name]}).cancel()
            except RequestError as error:
                if (error.field or "").startswith(name) and error.code != "conflict":
                    raise

    def _run(self, batch: pa.Table) -> pa.Table:
        requests = self._requests(batch)
        # Batches that were mixed in the queue would all end together, and leave the engine empty.
        with self._submitting:
            started = list(self._input_threads.map(self._submit, requests))
        results = [one if isinstance(one, Result) else one.result() for one in started]
        for error in (result.error for result in results):
            if error and error.code == "engine_stopped":  # It is no fault of any row.
                raise error
        added = pa.Table.from_pylist(list(map(_row, results)), _RESULT).columns
        for function in self._extract.values():
            added.append(pa.array([None if r.error else _for_arrow(function(r)) for r in results]))
        for name, column in zip(self._added.values(), added, strict=True):
            batch = batch.append_column(name, column)
        return batch

    def _requests(self, batch: pa.Table) -> list[dict[str, Any]]:
        names = batch.column_names
        for name in set(self._added.values()).intersection(names):
            raise ConfigError(f"the dataset already has a column {name!r}; set output_prefix")
        # A dataset's own ids may repeat, and such rows would fail whenever they ran together.
        named = (name for name in names if name in FIELDS and name != "request_id")
        columns = self._columns or {name: name for name in named}
        missing = [name for name in columns.values() if name not in names]
        if missing or not columns or _INPUTS.isdisjoint({*columns, *self._fields}):
            raise ConfigError(
                f"the stage finds no column for {missing or 'prompt or messages'} among {names}; "
                "give each field's column, as in columns={'prompt': 'question'}"
            )
        table = pa.table({field: batch[name] for field, name in columns.items()})
        rows = [_without_nulls(row) for row in table.to_pylist(maps_as_pydicts="lossy")]
        # Once any row has been of a usable kind, such rows are only bad ones, and fail alone.
        if not self._columns_fit and len(problems := set(map(_wrong_column, rows))) == 1:
            for problem in filter(None, problems):
                raise ConfigError(problem.format_map(columns))
        self._columns_fit = True
        return rows

    def _submit(self, request: dict[str, Any]) -> Future[Result] | Result:
        """Start a row, or return its refusal. It waits for room while other rows run."""
        alone = False
        while True:
            try:
                return self._llm.submit(request, **self._fields)
            except RequestError as error:
                if error.code != "overloaded" or alone:
                    return refused(request, error)
            time.sleep(_RETRY_SECONDS)
            stats = self._llm.stats()
            alone = not (stats["running"] or stats["waiting"] or stats["paused"])


def _wrong_column(row: dict[str, Any]) -> str | None:
    """Describe a usual mistake in the choice of columns. A field in braces stands for its own."""
    prompt = row.get("prompt")
    if prompt is not None and "messages" in row:
        return "rows have both {prompt!r} and {messages!r}; name only one of them in columns"
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return "the column {prompt!r} holds chats; give columns={{'messages': {prompt!r}}}"
    for field in "messages", "tools", "media":
        if isinstance(row.get(field), str):
            return f"the column {{{field}!r}} holds text, and {field} is a list; decode it first"
    return None


def _without_nulls(value: Any) -> Any:
    """Drop the nulls by which Arrow gives all objects of a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return list(map(_without_nulls, value))
    return value


def _for_arrow(value: Any) -> Any:
    """Convert a part of a `Result`. A mapping by token id becomes a list of keys and values."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _for_arrow(item) for key, item in value.items()} or None
        return [{"key": key, "value": _for_arrow(item)} for key, item in value.items()]
    return list(map(_for_arrow, value)) if isinstance(value, list) else builtin(value)


def _row(result: Result) -> dict[str, Any]:
    def entry(output: Output) -> dict[str, Any]:
        calls = [vars(call) for call in output.tool_calls] if output.tool_calls else None
        return vars(output) | {"tool_calls": calls}

    return {
        "generated_text": None if result.error else result.outputs[0].text,
        "outputs": list(map(entry, result.outputs)),
        "input_tokens": result.aux.input_tokens,
        "output_tokens": result.aux.output_tokens,
        "error": result.error and result.error.to_dict(),
    }
