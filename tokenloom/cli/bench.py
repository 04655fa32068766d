"""`tokenloom bench`: the command line of the benchmarks in `tokenloom.bench`."""

import asyncio
import importlib.util
import json
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.cli.settings import with_settings
from tokenloom.cli.terminal import note
from tokenloom.engine.errors import ConfigError, unknown_name
from tokenloom.engine.llm import LLM

Rows = Iterator[dict[str, Any]]


def _option(about: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=about, **limits)


@with_settings
def bench(
    model: Annotated[
        str | None, typer.Argument(help="The model to load, or its name on the server at --url.")
    ] = None,
    url: Annotated[
        str | None, _option("Benchmark the OpenAI-compatible server at this URL.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        _option(
            "An offline workload to run or, with --url, a chat load: agent, plain, json, schemas "
            "or steady. Repeat for several."
        ),
    ] = None,
    clients: Annotated[
        list[int] | None, _option("Run this many concurrent clients in a closed loop.", min=1)
    ] = None,
    rate: Annotated[
        list[float] | None,
        _option("Send this many requests a second, as Poisson arrivals.", min=0.001),
    ] = None,
    repeats: Annotated[
        int, _option("Runs of each workload, or requests for each client.", min=1)
    ] = 3,
    seconds: Annotated[float, _option("How long to send requests at --rate.", min=0.001)] = 20,
    prompt_tokens: Annotated[
        int, _option("The prompt length, with --clients or --rate.", min=1)
    ] = 512,
    output_tokens: Annotated[
        int, _option("The output length, with --clients or --rate.", min=1)
    ] = 256,
    highest_id: Annotated[int, _option("The highest token id in random prompts.", min=100)] = 29999,
    json_file: Annotated[
        Path | None, _option("Also write the results to this JSON file.", "--json")
    ] = None,
    plot: Annotated[Path | None, _option("Save a chart to this file. Needs matplotlib.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure the throughput and latency of a local model or a server, and print JSON lines."""
    from tokenloom.bench import agents, load, offline
    from tokenloom.bench.server import Server
    from tokenloom.bench.workloads import ALL_WORKLOADS, WORKLOADS

    for name in set(workload or ()).difference(agents.CLIENTS if url else ALL_WORKLOADS):
        raise ConfigError(
            f"{unknown_name('workload', name, ())}; choose from {', '.join(ALL_WORKLOADS)} "
            f"without --url, and from {', '.join(agents.CLIENTS)} with it"
        )
    if url and settings:
        raise ConfigError("the model's settings do not apply to a server at --url")
    if url and workload and rate:
        raise ConfigError(
            "--rate does not apply to a chat load, whose clients run in a closed loop"
        )
    for path in json_file, plot:
        if path and not path.parent.is_dir():
            raise ConfigError(f"cannot write {path}: its folder does not exist")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")
    size = load.Size(prompt_tokens, output_tokens, highest_id)

    def streamed(target: load.Target, levels: list[int]) -> Rows:
        yield from (load.closed_loop(target, size, count, repeats) for count in levels)
        yield from (load.poisson(target, size, arrivals, seconds) for arrivals in rate or ())

    def measured() -> Rows:
        if url:
            server = Server(url)
            served = model or asyncio.run(server.first_model())
            for name, count in product(workload or (), clients or [0]):
                yield asyncio.run(agents.measure(server, served, name, count))
            if not workload:
                levels = clients or ([] if rate else [1, 32, 256])
                yield from streamed(load.HttpTarget(server, served), levels)
        elif model:
            started = time.monotonic()
            with LLM(model, **settings) as llm:
                seconds_to_start = round(time.monotonic() - started, 1)
                note(json.dumps({"start_s": seconds_to_start, **llm.stats()["memory"]}))
                names = workload or ([] if clients or rate else list(WORKLOADS))
                yield from (offline.measure(llm, name, repeats) for name in names)
                yield from streamed(load.LocalTarget(llm), clients or [])
        else:
            raise ConfigError("give a model to load, or a server with --url")

    rows = []
    for row in measured():
        rows.append(row)
        print(json.dumps(row), flush=True)
        if json_file:
            json_file.write_text(json.dumps(rows, indent=1))
    if plot:
        from tokenloom.bench.chart import save_chart

        save_chart(rows, model or url or "", plot)
        note(f"Wrote {plot}")
