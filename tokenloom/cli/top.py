"""`tokenloom top`: a live view of a running server's load and requests."""

import http.client
import json
import sys
import time
import urllib.error
import urllib.request
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tokenloom.cli.settings import UrlOption
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.rayapp.config import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, admin_digest, api_digest

_TIMEOUT_SECONDS = 10
_OTHER_LINES = 14  # The lines of the screen that are not request rows.
_REFUSALS = {  # by HTTP status
    401: ("unauthorized", None, "the server needs its --api-key"),
    403: ("forbidden", None, "a tenant's key opens no statistics; give the server's --api-key"),
    404: ("model_not_found", None, "the server has no such --model, or is not tokenloom"),
}


class Snapshot(NamedTuple):
    """A server's statistics and requests at one moment."""

    time: float
    stats: dict[str, Any]
    requests: list[dict[str, Any]] | None  # None without the admin key


def top(
    url: UrlOption = "http://127.0.0.1:8000",
    interval: Annotated[float, typer.Option(help="Seconds between refreshes.")] = 1.0,
    admin_key: Annotated[
        str | None,
        typer.Option(
            envvar=ADMIN_KEY_VARIABLE, help="The server's admin key, to list its requests."
        ),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=API_KEY_VARIABLE, help="The server's API key.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to watch, if the server has several.")
    ] = None,
) -> None:
    """Watch a running server until Ctrl-C. If the output is not a terminal, print one snapshot."""
    if not 0.05 <= interval <= 3600:
        raise ConfigError(f"--interval must be from 0.05 to 3600 seconds, not {interval}")
    admin_digest(admin_key), api_digest(api_key)  # Refuse keys that cannot go in a header.
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    query = "" if model is None else f"?{urlencode({'model': model})}"
    console, read = Console(), partial(_read, url, query, api_key, admin_key)
    with suppress(KeyboardInterrupt):
        before = read()
        if not sys.stdout.isatty():
            time.sleep(interval)
            console.print(render(url, before, read(), None))
            return
        with Live(console=console, screen=True, auto_refresh=False) as live:
            now = before
            while True:
                live.update(render(url, before, now, console.height), refresh=True)
                time.sleep(interval)
                before, now = now, read()


def _read(url: str, query: str, api_key: str | None, admin_key: str | None) -> Snapshot:
    """Fetch a snapshot, and turn any failure into an error that the user can act on."""
    try:
        stats, at = _get(f"{url}/stats{query}", api_key or admin_key), time.monotonic()
        if not isinstance(stats, dict) or not stats.keys() & {"totals", "replicas", "models"}:
            raise ValueError("its /stats is not tokenloom's")
        if "models" in stats:
            raise ConfigError(f"give --model: one of {list(stats['models'])!a}")
        try:
            return Snapshot(
                at, stats, _get(f"{url}/admin/request_stats{query}", admin_key or api_key)
            )
        except urllib.error.HTTPError as error:
            if error.code not in (401, 403):
                raise
            if admin_key is not None:
                raise RequestError("unauthorized", None, "the admin key was refused") from None
            return Snapshot(at, stats, None)
    except ConfigError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        if status := _REFUSALS.get(getattr(error, "code", 0)):
            raise RequestError(*status) from None
        reason = ascii(str(getattr(error, "reason", error)))[1:-1][:200]
        message = f"no statistics from {url!a}; is a server running? ({reason})"
        raise RequestError("server_error", None, message) from None


def _get(url: str, key: str | None) -> Any:
    """Fetch JSON without a proxy. The key is never sent on to the target of a redirect."""
    request = urllib.request.Request(url)
    if key is not None:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=_TIMEOUT_SECONDS) as reply:
        return json.load(reply)


def render(url: str, before: Snapshot, now: Snapshot, height: int | None) -> RenderableType:
    """Render one screen from two snapshots. Rates cover the time between them."""
    if "totals" not in now.stats:
        return _text(f"tokenloom at {url} has no replica; {now.stats['waiting']} requests wait")
    replicas = [list(reading.stats.get("replicas", [None])) for reading in (before, now)]
    if now.stats["iteration"] < before.stats["iteration"] or replicas[0] != replicas[1]:
        before = now
    rows = None if height is None else max(height - _OTHER_LINES, 1)
    title = _text(f"tokenloom at {url}, over the last {now.time - before.time:.1f} s", "bold")
    return Group(title, _summary(before, now), Text(), _requests(now.requests, rows))


def _summary(before: Snapshot, now: Snapshot) -> Table:
    """Return the table of throughput, load and latency."""
    stats, old, new = now.stats, before.stats["totals"], now.stats["totals"]
    seconds, kv = (now.time - before.time) or 1, stats["kv"]
    outputs, prompts, preemptions = (
        (new[name] - old[name]) / seconds for name in ("output_tokens", "prompt_tokens", "pauses")
    )
    ended = (sum(new["ended"].values()) - sum(old["ended"].values())) / seconds
    kv_use = kv["used_blocks"] / (kv["total_blocks"] or 1)  # A pooling model has no cache.
    lines = {
        "Throughput": f"{outputs:,.0f} output tokens/s, {prompts:,.0f} prompt tokens/s, "
        f"{ended:,.1f} ended/s",
        "Sequences": f"{stats['running']} running of {stats['limits']['max_batch_size']}, "
        f"{stats['waiting']} waiting, {stats['paused']} paused",
        "KV cache": f"{kv_use:.0%} used ({kv['used_blocks']:,} of "
        f"{kv['total_blocks']:,} blocks), hit rate {kv['hit_rate']:.0%}",
        "Preemptions": f"{preemptions:,.1f}/s, {new['pauses']:,} in all",
        "First token": _percentiles(old["first_token_seconds"], new["first_token_seconds"]),
        "Token gap": _percentiles(old["gap_seconds"], new["gap_seconds"]),
    }
    table = Table.grid(padding=(0, 2))
    for name, line in lines.items():
        table.add_row(_text(name, "cyan"), _text(line))
    return table


def _percentiles(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Format p50, p90 and p99 between two histograms, each as its bucket's upper bound."""
    below = list(accumulate(b - a for a, b in zip(old["counts"], new["counts"], strict=True)))
    if below[-1] <= 0:
        return "-"
    bounds = [f"<= {bound * 1e3:,.1f} ms" for bound in new["bounds"]]
    bounds.append(f"> {new['bounds'][-1]:.3g} s")
    return ", ".join(
        f"p{p} {bounds[bisect_left(below, below[-1] * p / 100)]}" for p in (50, 90, 99)
    )


def _requests(requests: list[dict[str, Any]] | None, max_rows: int | None) -> RenderableType:
    """Return the table of up to `max_rows` requests, with the waiting ones last."""
    if requests is None:
        return Text("Give --admin-key to list the requests.")
    shown = sorted(requests, key=lambda request: request["state"] == "WAITING")[:max_rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Request", no_wrap=True, max_width=28)
    for name in "State", "Stage", "Prompt", "Output", "Blocks":
        table.add_column(name, no_wrap=True)
    for request in shown:
        prompt = f"{request['prefill_position']}/{request['prompt_tokens']}"
        cells = request["request_id"], request["state"], request["stage"], prompt
        table.add_row(*map(_text, (*cells, request["output_tokens"], request["blocks"])))
    hidden = len(requests) - len(shown)
    return Group(table, Text(f"and {hidden:,} more")) if hidden else table


def _text(value: object, style: str = "") -> Text:
    """Return plain text that is never parsed as markup, with unprintable characters escaped."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)), style)
