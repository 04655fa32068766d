"""`tokenloom serve`: serves a model on a Ray instance of its own."""

import json
import os
import secrets
import select
import shlex
import signal
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.cli.settings import ModelArgument, with_settings
from tokenloom.cli.terminal import note, phase
from tokenloom.engine.config import Config
from tokenloom.engine.models.specs.pooling import PoolingSpec
from tokenloom.rayapp.config import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, AppConfig, HttpConfig
from tokenloom.rayapp.observability import tracing
from tokenloom.rayapp.observability.request_log import RequestPrinter
from tokenloom.rayapp.tenants.settings import read_tenants

_PATH_SETTINGS = (
    "model", "tokenizer", "chat_template", "speculation", "loras", "lora_dir", "media_folders",
)  # fmt: skip


@with_settings
def serve(
    model: ModelArgument,
    config: Annotated[  # `ServeCommand` has read it by now.
        str | None,
        typer.Option(metavar="FILE", help="YAML whose keys are these flags. Flags override it."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    admin_key: Annotated[
        str | None,
        typer.Option(envvar=ADMIN_KEY_VARIABLE, help="The Bearer token for /admin."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar=API_KEY_VARIABLE,
            help="The Bearer token for the API. With it, /admin is closed without --admin-key.",
        ),
    ] = None,
    tenants: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="YAML that lists tenants, with their keys and quotas."),
    ] = None,
    allow_no_key: Annotated[
        str | None,
        typer.Option(
            help="Listen on a non-loopback address without a key: 'api' opens the API, "
            "and 'all' opens /admin too."
        ),
    ] = None,
    allowed_origins: Annotated[
        str | None,
        typer.Option(
            help="The origins of web pages that may call the API, with commas between them, or *."
        ),
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(help="Seconds that open requests get to finish after SIGTERM.")
    ] = 10.0,
    max_body_bytes: Annotated[
        int, typer.Option(help="The largest request body to accept, in bytes.")
    ] = HttpConfig.max_body_bytes,
    max_open_requests: Annotated[
        int, typer.Option(help="The limit on concurrent requests. Further ones get a 429.")
    ] = HttpConfig.max_open_requests,
    reader_timeout: Annotated[
        float, typer.Option(help="Seconds after which a stalled client is disconnected.")
    ] = HttpConfig.reader_timeout,
    log_requests: Annotated[
        bool, typer.Option(help="Print a line of JSON for each request.")
    ] = True,
    otlp_traces_endpoint: Annotated[
        str | None,
        typer.Option(
            help="Send OpenTelemetry spans there: by HTTP if it ends in /v1/traces, or by gRPC."
        ),
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Start a local Ray and serve a model with OpenAI's and Anthropic's APIs.

    It also takes the flags of `vllm serve`, and says which it cannot follow.
    """
    from tokenloom.engine.models.checkpoint import Checkpoint
    from tokenloom.rayapp import launcher

    started = time.monotonic()
    given = vars(Config(model, **settings))
    # Expand ~ here, because Ray's processes have another home folder.
    paths = {name: _expanded(given[name]) for name in _PATH_SETTINGS if name in given}
    if tenants and not api_key:  # This command reads /stats, which no tenant's key opens.
        api_key = secrets.token_urlsafe()
    args = {"served_model_name": model, **given, **paths} | {
        "api_key": api_key,
        "admin_key": admin_key,
        "tenants": tenants and read_tenants(tenants),
        "allow_no_key": allow_no_key,
        "allowed_origins": allowed_origins,
        "drain_timeout": drain_timeout,
        "max_body_bytes": max_body_bytes,
        "max_open_requests": max_open_requests,
        "reader_timeout": reader_timeout,
    }
    app_config = AppConfig.of(args)  # Refuse bad settings before anything starts.
    (served,) = app_config.models
    app_config.http_config.at(host)
    if otlp_traces_endpoint:
        tracing.export_to(otlp_traces_endpoint)
    tracing.export_protocol()  # It raises if the environment names an unknown one.
    launcher.check_port(host, port)
    with phase("Reading the model's config"):
        checkpoint = Checkpoint.open(served.config)
    launcher.interrupt_on_termination()
    with phase("Fetching the weights"):
        checkpoint.weight_files()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with phase("Starting Ray"):
            logs = stack.enter_context(launcher.local_ray(served.config.device == "cuda"))
            note(f"  its logs are in {logs}")
        with phase("Starting Serve and loading the model"):
            url = launcher.deploy(args, host, port)
        with launcher.until_signal() as received:
            _describe(url, api_key, max_open_requests)
            print(f"Ready in {time.monotonic() - started:.0f} s at {url}/v1. Try:")
            # By now, the home folder is a private one.
            example = _example_request(url, api_key, Path.home(), checkpoint.pooling)
            print(f"  {example}", flush=True)
            if log_requests:
                stack.enter_context(RequestPrinter(Path(logs)))
        if select.select([], [sys.stderr], [], 0)[1]:  # Requests may have filled a pipe.
            note("Stopping ...")
        seconds = drain_timeout if received == [signal.SIGTERM] else 0
        launcher.drain(served.deployment, seconds)


def _expanded(value: Any) -> Any:
    """Expand a leading ~ in a path, or in each path of a list or a mapping."""
    if isinstance(value, dict):
        return {name: _expanded(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(_expanded, value))
    return os.path.expanduser(value) if isinstance(value, str) else value


def _describe(url: str, key: str | None, max_open_requests: int) -> None:
    """Print the new server's start-up times and capacity."""
    from tokenloom.rayapp.node_env import MAX_CONNECTIONS_VARIABLE, files_needed

    request = urllib.request.Request(f"{url}/stats", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        stats = json.load(reply)
    for name, spent in stats["start_seconds"].items():
        note(f"    {name}: {spent:.1f} s")
    cache = stats["kv"]["total_blocks"] * stats["kv"]["block_size"]
    held = f", and the KV cache holds {cache}" if cache else ""
    note(f"The context is {stats['limits']['max_model_len']} tokens{held}.")
    connections = int(os.environ.get(MAX_CONNECTIONS_VARIABLE, max_open_requests))
    if connections < max_open_requests:
        note(
            f"The proxy holds {connections} connections, and further ones wait. To hold "
            f"{max_open_requests}, it needs `ulimit -Hn` above {files_needed(max_open_requests)}."
        )


def _example_request(
    url: str, key: str | None, private_folder: Path, pooling: PoolingSpec | None = None
) -> str:
    """Return a curl command. It reads the key from a file, since output often ends up in logs."""
    route, body = "v1/completions", {"prompt": "Once upon a time", "max_tokens": 32}
    if pooling and len(pooling.labels) == 1:
        route, body = "v1/rerank", {"query": "What draws moths?", "documents": ["Snow", "Lamps"]}
    elif pooling:
        route, body = "classify" if pooling.labels else "v1/embeddings", {"input": "I like moths."}
    command = ["curl", f"{url}/{route}", "-H", "Content-Type: application/json"]
    if key:
        header = private_folder / "authorization"
        header.touch(0o600)
        header.write_text(f"Authorization: Bearer {key}\n")
        command += ["-H", f"@{header}"]
    return shlex.join([*command, "-d", json.dumps(body)])
