"""Which keys a query sees under `causal` and `window`, in integers known at compile time.

Both options are one band of diagonals: row i sees column j if low <= j - i <= high. Rows are
queries and columns keys. For scores held the other way round, pass (-high, -low).

Every range is half open. This module imports nothing, so the planners count with the very
functions that the kernels loop with.
"""


def visible_columns(
    low: int, high: int, row_start: int, row_stop: int, start: int, stop: int
) -> tuple[int, int]:
    """The part of columns [start, stop) that some row sees. Its ends are equal if none does."""
    first = min(max(row_start + low, start), stop)
    if low > high:
        return first, first
    return first, max(min(row_stop + high, stop), first)


def cut_on_left(low: int, row_stop: int, start: int, stop: int) -> tuple[int, int]:
    """The part of columns [start, stop) that lies before the band for some row."""
    return start, min(max(row_stop - 1 + low, start), stop)


def cut_on_right(high: int, row_start: int, start: int, stop: int) -> tuple[int, int]:
    """The part of columns [start, stop) that lies beyond the band for some row."""
    return min(max(row_start + high + 1, start), stop), stop


def has_empty_rows(low: int, high: int, rows: int, columns: int) -> bool:
    """Whether the band leaves some row without a column."""
    return low > high or high < 0 or rows - 1 + low >= columns


def columns_to_visit(
    low: int, high: int, row_start: int, row_stop: int, columns: int, align: int
) -> tuple[int, int]:
    """The columns that some row sees, widened to start on a multiple of `align`.

    Rows that see nothing get the one nearest column. Masking then empties it, so they come out
    as empty rows with no code of their own.
    """
    start, stop = visible_columns(low, high, row_start, row_stop, 0, columns)
    start = min(start, columns - 1)
    return start - start % align, max(stop, start + 1)
