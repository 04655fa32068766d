"""Starting `tokenloom` as a user would, and talking to a server."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "tokenloom"]


def tokenloom(*arguments, typed=""):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, input=typed, text=True, capture_output=True, env=_users_environment()
    )


def _users_environment():
    """Without what tests/run sets for Ray: `tokenloom serve` has to see to that itself."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") or k == "RAY_TMPDIR"}
    return kept | {"HOME": tempfile.mkdtemp(dir=os.environ.get("RAY_TMPDIR"))}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(model, *flags):
    """Gives the process, once it is ready, with its `url` and what it has `printed`."""
    port = free_port()
    process = subprocess.Popen(
        [*COMMAND, "serve", str(model), "--port", str(port), *flags],
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=_users_environment(),
        start_new_session=True,
    )  # fmt: skip
    process.url, process.printed = f"http://127.0.0.1:{port}", ""
    try:
        while "curl" not in process.printed:
            line = process.stdout.readline()
            assert line, process.printed
            process.printed += line
        yield process
    finally:
        process.terminate()
        process.wait(60)
        process.stdout.close()


def fetch(url, body=None, headers=()):
    """The status and the JSON of the answer."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"content-type": "application/json", **dict(headers)}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return found


def is_idle(stats):
    return stats["running"] + stats["waiting"] + stats["paused"] + stats["kv"]["used_blocks"] == 0
