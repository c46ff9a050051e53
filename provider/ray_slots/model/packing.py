"""How a `PACK` placement group is kept off nodes that could be joined into a wider one.

Ray spreads such a group over any idle nodes before the scheduler hears of it. On plain Ray those
would be one node for each host, and vLLM relies on that. So such nodes have a label, and the group
asks for nodes without it. The scheduler then lays the group out as it does with no node up.

Every Python of a node loads this by its path, so it imports nothing of ours.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

NARROW_LABEL = "ray-slots/narrow"  # Its value is the node's count of GPUs, or else:
NOT_NARROW = "no"
_NODE_LABEL = "ray.io/node-id"
_WIDEST_HOST = 16


def selectors(
    bundles: Sequence[Mapping[str, float]], own: Sequence[Mapping[str, str]]
) -> list[dict[str, str]]:
    """One for each bundle of a `PACK` group, from those that its program has given."""
    gpus = [bundle.get("GPU", 0) for bundle in bundles]
    wanted = [count for count in gpus if count]
    # The rest of a GPU in use, like a node that is named, is to be had only where it is.
    is_tied = any(count % 1 for count in wanted) or any(_NODE_LABEL in given for given in own)
    if len(wanted) < 2 or is_tied:
        return [dict(given) for given in own]
    too_few = range(1, min(int(sum(wanted)), _WIDEST_HOST))
    wide_enough = {NARROW_LABEL: f"!in({','.join(map(str, too_few))})"}
    return [{**wide_enough, **given} if count else dict(given) for count, given in zip(gpus, own)]
