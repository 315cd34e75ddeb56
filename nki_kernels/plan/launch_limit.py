"""What the ops hold their launches to: how many there are, and how large a tensor each takes."""

from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS

MAX_LAUNCHES = 4096
"""Of one call, on each device."""
MAX_ELEMENTS = 2**31 - 1
"""Of a tensor in a launch: a kernel's offsets are 32-bit."""


def check_launches(count: float, work: str, pinned: bool = False) -> None:
    """Refuse `work`, such as "a softmax of 8 x 64", if it takes too many launches."""
    if count > MAX_LAUNCHES:
        raise ValueError(
            f"{work} needs more than {MAX_LAUNCHES:,} launches of {MAX_INSTRUCTIONS:,} "
            "instructions: cut it into smaller calls" + ", or pin larger blocks" * pinned
        )


@dataclass(frozen=True)
class Tally:
    """The launches of work that is cut level by level. Its first part has passed every level."""

    work: str
    count: int = 1

    def times(self, parts: int) -> "Tally":
        """The tally once each part so far is cut in `parts`, unless that makes too many."""
        check_launches(self.count * parts, self.work)
        return Tally(self.work, self.count * parts)
