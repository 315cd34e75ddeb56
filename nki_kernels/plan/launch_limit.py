"""The most launches that an op cuts one device's work into."""

from nki_kernels.chips import MAX_INSTRUCTIONS

MAX_LAUNCHES = 4096


def check_launches(count: float, work: str, pinned: bool = False) -> None:
    """Refuse `work`, such as "a softmax of 8 x 64", if it takes too many launches."""
    if count > MAX_LAUNCHES:
        raise ValueError(
            f"{work} needs more than {MAX_LAUNCHES:,} launches of {MAX_INSTRUCTIONS:,} "
            "instructions: cut it into smaller calls" + ", or pin larger blocks" * pinned
        )
