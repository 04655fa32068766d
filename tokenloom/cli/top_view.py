"""A frame of `tokenloom top`, from two readings of a server."""

from bisect import bisect_left
from itertools import accumulate
from typing import Any, NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

_OTHER_LINES = 14  # of a frame, beside the requests' rows


class Reading(NamedTuple):
    time: float
    stats: dict[str, Any]
    requests: list[dict[str, Any]] | None  # None without the admin key


def frame(url: str, before: Reading, now: Reading, height: int | None) -> RenderableType:
    if "totals" not in now.stats:
        return _text(f"tokenloom at {url} has no replica; {now.stats['waiting']} requests wait")
    replicas = [list(reading.stats.get("replicas", [None])) for reading in (before, now)]
    if now.stats["iteration"] < before.stats["iteration"] or replicas[0] != replicas[1]:
        before = now
    rows = None if height is None else max(height - _OTHER_LINES, 1)
    title = _text(f"tokenloom at {url}, over the last {now.time - before.time:.1f} s", "bold")
    return Group(title, _summary(before, now), Text(), _requests(now.requests, rows))


def _summary(before: Reading, now: Reading) -> Table:
    stats, old, new = now.stats, before.stats["totals"], now.stats["totals"]
    seconds, kv = (now.time - before.time) or 1, stats["kv"]
    outputs, prompts, pauses = (
        (new[name] - old[name]) / seconds for name in ("output_tokens", "prompt_tokens", "pauses")
    )
    ended = (sum(new["ended"].values()) - sum(old["ended"].values())) / seconds
    lines = {
        "Throughput": f"{outputs:,.0f} output tokens/s, {prompts:,.0f} prompt tokens/s, "
        f"{ended:,.1f} ended/s",
        "Sequences": f"{stats['running']} running of {stats['limits']['max_batch_size']}, "
        f"{stats['waiting']} waiting, {stats['paused']} paused",
        "KV cache": f"{kv['used_blocks'] / kv['total_blocks']:.0%} used ({kv['used_blocks']:,} of "
        f"{kv['total_blocks']:,} blocks), hit rate {kv['hit_rate']:.0%}",
        "Pauses": f"{pauses:,.1f}/s, {new['pauses']:,} in all",
        "First token": _percentiles(old["first_token_seconds"], new["first_token_seconds"]),
        "Token gap": _percentiles(old["gap_seconds"], new["gap_seconds"]),
    }
    table = Table.grid(padding=(0, 2))
    for name, line in lines.items():
        table.add_row(_text(name, "cyan"), _text(line))
    return table


def _percentiles(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Each as the upper bound of its bucket."""
    below = list(accumulate(b - a for a, b in zip(old["counts"], new["counts"], strict=True)))
    if below[-1] <= 0:
        return "-"
    bounds = [f"<= {bound * 1e3:,.1f} ms" for bound in new["bounds"]]
    bounds.append(f"> {new['bounds'][-1]:.3g} s")
    return ", ".join(
        f"p{p} {bounds[bisect_left(below, below[-1] * p / 100)]}" for p in (50, 90, 99)
    )


def _requests(requests: list[dict[str, Any]] | None, most: int | None) -> RenderableType:
    if requests is None:
        return Text("Give --admin-key to list the requests.")
    shown = sorted(requests, key=lambda request: request["state"] == "WAITING")[:most]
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
    """Never markup, and what a terminal could act on is spelled out."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)), style)
