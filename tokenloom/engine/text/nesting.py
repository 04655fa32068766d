"""Bounds how deep a grammar's references lead.

llguidance compiles them by recursion, and a chain of a few thousand overflows its stack, which ends
the process.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Set
from typing import TypeVar

from tokenloom.engine.errors import RequestError

Rule = TypeVar("Rule", bound=Hashable)


def check_nesting(
    field: str, levels: Mapping[Rule, int], uses: Mapping[Rule, Set[Rule]], limit: int
) -> None:
    """`levels` is each rule's own depth, and `uses` the rules that it refers to."""
    waiting = {rule: {other for other in uses.get(rule, ()) if other in levels} for rule in levels}
    users = defaultdict(list)
    for rule, used in waiting.items():
        for other in used:
            users[other].append(rule)
    below, deepest = dict.fromkeys(levels, 0), 0
    ready = [rule for rule, used in waiting.items() if not used]
    for rule in ready:  # it grows, from the leaves up
        depth = levels[rule] + below[rule]
        deepest = max(deepest, depth)
        for user in users[rule]:
            below[user] = max(below[user], depth)
            waiting[user].remove(rule)
            if not waiting[user]:
                ready.append(user)
    # What is left leads into a cycle. One chain may pass through all of it, though each only once.
    deepest += sum(levels[rule] for rule, used in waiting.items() if used)
    if deepest > limit:
        message = (
            f"{field}: its references may nest {deepest} levels deep, and the limit is {limit}; "
            "use fewer definitions that refer to each other"
        )
        raise RequestError("invalid_value", field, message)
