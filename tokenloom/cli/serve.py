"""`tokenloom serve`."""

import json
import os
import shlex
import signal
import time
import urllib.request
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer

from tokenloom.cli.settings import ModelArgument, with_settings
from tokenloom.cli.terminal import note, phase
from tokenloom.engine.config import checked_config
from tokenloom.rayapp.http.access import KEY_VARIABLE, admin_digest


@with_settings
def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    admin_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="A Bearer token that /admin asks for.")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Start a local Ray and serve a model with an OpenAI-compatible API."""
    from tokenloom.engine.checkpoint import Checkpoint
    from tokenloom.rayapp.local import check_port, deploy, interrupt_on_termination, local_ray

    started = time.monotonic()
    paths = {"model": model} | {
        k: settings[k] for k in ("tokenizer", "chat_template") if k in settings
    }
    expanded = {
        name: os.path.expanduser(path) for name, path in paths.items()
    }  # Ray's home differs
    config = checked_config(**{"served_model_name": model, **settings, **expanded})
    admin_digest(admin_key)  # a bad one is refused before anything starts
    check_port(host, port)
    checkpoint = Checkpoint.open(config)
    interrupt_on_termination()
    with phase("Fetching the weights"):
        checkpoint.weight_files()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with phase("Starting Ray"):
            note(f"  its logs are in {stack.enter_context(local_ray())}")
        with phase("Starting Serve and loading the model"):
            deploy(config, host, port, admin_key)
        _announce(host, port, time.monotonic() - started)
        stack.callback(note, "Stopping ...")
        while True:
            signal.pause()


def _announce(host: str, port: int, seconds: float) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/stats") as reply:
        stats = json.load(reply)
    for name, spent in stats["start_seconds"].items():
        note(f"    {name}: {spent:.1f} s")
    cache = stats["kv"]["total_blocks"] * stats["kv"]["block_size"]
    note(
        f"The context is {stats['limits']['max_model_len']} tokens, and the KV cache holds {cache}."
    )
    body = shlex.quote(json.dumps({"prompt": "Once upon a time", "max_tokens": 32}))
    print(f"Ready in {seconds:.0f} s at {url}/v1. Try:")
    print(f"  curl {url}/v1/completions -H 'Content-Type: application/json' -d {body}", flush=True)
