"""From the lengths of a ragged batch to the entries of its backward pass.

A sequence's queries are cut into *chunks*, from its end. A chunk with the last of the keys that it
sees is an *entry*. If it sees more than any bucket has, *far* entries take the earlier ones. As in
`varlen_entries.py`, a kernel runs this on tiles, and the host on numpy arrays, to price a batch.
"""

from typing import NamedTuple

from .varlen_backward_records import VarlenBackwardLaunch
from .varlen_entries import Candidates, Lengths, Reader, Values


class Entry(NamedTuple):
    """A row of the table: the forward pass's `Field`s, and two more."""

    batch: Values
    first_query: Values
    query_end: Values
    first_key: Values
    last_key: Values
    frame_end: Values
    shift: Values
    """From a query to its own key."""
    far: Values
    """The far entries of its chunk that run before it."""


class Chunks(NamedTuple):
    entry: Entry
    is_real: Values
    """Whether it has a query that sees a key."""
    height: Values
    width: Values
    """The queries and the keys that its entry's bucket must hold."""
    is_followed: Values
    """Whether its sequence has later chunks."""


def find_chunks(
    reader: Reader, number: Values, lengths: Lengths, launch: VarlenBackwardLaunch
) -> Chunks:
    """A candidate's chunk is as far from its sequence's end as the candidate is from the start."""
    found = lengths.locate(reader, number, launch.batch, launch.chunk)
    end = found.q_end - (found.first - found.q_start)
    chunk = found._replace(q_start=(end - launch.chunk).clip(min=found.q_start), q_end=end)
    if lengths.q_ids is not None:
        places = (x.clip(0, launch.batch.queries - 1) for x in (chunk.q_start, end - 1))
        ids = (reader.read(lengths.q_ids, chunk.batch, place) for place in places)
        start, stop = reader.run(lengths.k_ids, chunk.batch, *ids)
        chunk = chunk._replace(
            k_start=start.clip(min=chunk.k_start), k_end=stop.clip(max=chunk.k_end)
        )
    entry = _in_band(chunk, launch)
    height, width = entry.query_end - entry.first_query, entry.frame_end - entry.first_key
    if launch.far:
        entry = entry._replace(far=(width - 1).clip(min=0) // launch.far.keys)
        # Only the buckets that are wider than a block take over the dq of far entries.
        width = (width - entry.far * launch.far.keys).clip(min=(entry.far > 0) * (launch.block + 1))
    is_real = (height > 0) * (entry.last_key >= entry.first_key)
    return Chunks(entry, is_real, height, width, found.first > found.q_start)


def _in_band(chunk: Candidates, launch: VarlenBackwardLaunch) -> Entry:
    """A chunk's queries whose band holds a key, and the keys that it holds for any of them."""
    _, batch, q_start, q_end, k_start, k_end, shift, *_ = chunk
    left, right = launch.batch.left, launch.batch.right
    if right is not None:
        q_start = q_start.clip(min=k_start - shift - right)
    if left is not None:
        q_end = q_end.clip(max=k_end - shift + left)
        k_start = k_start.clip(min=q_start + shift - left)
    frame_end = k_end
    if right is not None:
        band_end = q_end + shift + right
        k_end = k_end.clip(max=band_end)
        frame_end = band_end if launch.follows_band else k_end
    if not launch.far:  # in case the bound on a sequence's keys was wrong
        k_start = k_start.clip(min=frame_end - launch.buckets[-1].keys)
    return Entry(batch, q_start, q_end, k_start, k_end - 1, frame_end, shift, far=shift * 0)
