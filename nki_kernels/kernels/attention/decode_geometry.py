"""How decode cuts a sequence's keys into splits, and those into pieces. The planner uses it too.

Softmax doesn't mind the order of its keys, so they can lie on the partitions in long runs.
"""

from ..pieces import LANES, pieces


def core_pieces(
    keys: int, splits: int, run: int, paged: bool, cores: int, core: int
) -> list[tuple[int, int, int]]:
    """The pieces of the splits that fall to `core`, when `cores` share one sequence.

    Pages are gathered in runs of one size, so their splits meet between runs.
    """
    grain = run if paged else LANES
    grains = (keys + grain - 1) // grain
    found = []
    for split in range(splits * core // cores, splits * (core + 1) // cores):
        start, stop = grains * split // splits * grain, grains * (split + 1) // splits * grain
        found.extend(pieces(start, min(stop, keys), run, paged))
    return found
