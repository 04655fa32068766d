"""The stages' timings, as one table and one trace."""

from typing import Any


def joined_profile(stages: list[dict[str, Any]]) -> dict[str, Any]:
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
    """In Chrome's trace format. A step stands at its launch, or after the one before."""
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
