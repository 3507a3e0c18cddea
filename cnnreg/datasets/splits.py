"""Holding images out of data that comes undivided."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def split(digests: Sequence[int], classes: Sequence[Hashable], share: float) -> tuple[list[int], list[int]]:
    """The positions to keep and to hold out: `share` of each class that has two different images or more.

    The images' digests stand in for a shuffle. So identical files stay together, and names, order and
    seeds change nothing: versions trained on the same data hold out the same images.
    """
    members = defaultdict(list)
    for digest, kind in dict(zip(digests, classes, strict=True)).items():
        members[kind].append(digest)
    held_out = set()
    for group in members.values():
        count = min(max(1, round(share * len(group))), len(group) - 1)
        held_out.update(sorted(group)[:count])
    positions = range(len(digests))
    return (
        [at for at in positions if digests[at] not in held_out],
        [at for at in positions if digests[at] in held_out],
    )
