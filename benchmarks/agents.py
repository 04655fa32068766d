"""Make the agent benchmark's models, serve one, and print the table of the chat loads.

    python -m benchmarks.agents [--engine vllm] [--shape tiny --offline-shape tiny] [FLAG ...]

The served model has Llama 8B's layers, random weights, and SmolLM2's tokenizer, chat template and
vocabulary. The offline pair of workloads, with and without a schema, runs on Llama 3.2 1B's layers.
Other flags go to the server. Each load's figures also go to stderr as soon as it has ended.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import free_port
from tokenloom import RequestError
from tokenloom.bench import agents
from tokenloom.bench.load import HttpTarget, Size, closed_loop
from tokenloom.bench.server import Server
from tokenloom.bench.workloads import list_schema

SERVERS = {"tokenloom": [sys.executable, "-m", "tokenloom", "serve"], "vllm": ["vllm", "serve"]}
OFFLINE = {
    "tokenloom": [sys.executable, "-m", "tokenloom", "bench"],
    "vllm": [sys.executable, "-m", "benchmarks.vllm_offline"],
}


def model_folder(shape: str, options: argparse.Namespace) -> Path:
    """Return a model's folder. Another process writes it, so that this one holds no GPU memory."""
    folder = options.models / f"{shape}-{Path(options.tokenizer).name}"
    if not (folder / "model.safetensors").exists():
        code = "import sys, pathlib, benchmarks.make_checkpoint as m; s, f, t = sys.argv[1:]; "
        code += "m.main(s, pathlib.Path(f), t)"
        subprocess.run([sys.executable, "-c", code, shape, folder, options.tokenizer], check=True)
    return folder


@contextmanager
def served(engine: str, folder: Path, flags: list[str]) -> Iterator[tuple[Server, str]]:
    """Start a server on loopback, and yield it and its model's name once it answers."""
    port = free_port()
    command = [*SERVERS[engine], folder, "--host", "127.0.0.1", "--port", str(port), *flags]
    server, model = Server(f"127.0.0.1:{port}"), None
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            while model is None:
                if process.poll() is not None:
                    sys.exit(f"the server ended with status {process.returncode}")
                try:
                    model = asyncio.run(server.first_model())
                except RequestError:
                    time.sleep(0.3)
            yield server, model
        finally:
            process.terminate()


def warm_up(server: Server, model: str, clients: int) -> None:
    """Pay the costs of a first batch and a first grammar, with prompts that no load has."""

    async def first_grammar() -> None:
        schema = {"name": "r", "schema": list_schema("warm_up")}
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
        async with server.session() as http:
            async for _ in server.chunks(http, "chat/completions", body):
                pass

    closed_loop(HttpTarget(server, model), Size(512, 16, 29999), clients, 1)
    asyncio.run(first_grammar())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--engine", choices=SERVERS, default="tokenloom")
    parser.add_argument("--shape", default="llama-8b")
    parser.add_argument("--offline-shape", default="llama-1b", help="none skips that part.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "models"))
    parser.add_argument(
        "--clients", type=int, default=0, help="By default, each load's own number."
    )
    options, flags = parser.parse_known_args()

    lines = ["| Load | Tokens a second | First token p50 / p99, ms | Gap p50 / p99, ms |"]
    lines.append("|---|--:|--:|--:|")
    with served(options.engine, model_folder(options.shape, options), flags) as (server, model):
        warm_up(server, model, options.clients or 64)
        for load in agents.CLIENTS:
            row = asyncio.run(agents.measure(server, model, load, options.clients))
            print(json.dumps(row), file=sys.stderr, flush=True)
            lines.append(
                "| {load} | {out_tok_s:,.0f} | {ttft_p50_ms:,.0f} / {ttft_p99_ms:,.0f} | "
                "{gap_p50_ms:.1f} / {gap_p99_ms:.1f} |".format(**row)
            )
    print(*lines, sep="\n", flush=True)

    if options.offline_shape != "none":
        command = [*OFFLINE[options.engine], model_folder(options.offline_shape, options)]
        command += "--repeats=2", "--workload=schema", "--workload=no_schema"
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        for line in output.splitlines():
            if line.startswith('{"workload"'):
                row = json.loads(line)
                print(f"| {row['workload']}, offline | {max(row['runs']):,.0f} | | |")


if __name__ == "__main__":
    main()
