"""A layout as text and as a picture."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

from rich.console import Console
from rich.table import Table

from nki_kernels.core.partition import Box, cells, shape_of, volume
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.timeline import new_figure

Layout: TypeAlias = Any
"""A `sharding.layout.Layout`, which prints and draws itself through this module."""

PANELS_IN_ROW = 4


def describe(layout: Layout) -> str:
    """The whole problem's shapes, then each shard's slices and shapes, then the merges."""
    lines = [f"{layout.op} on {layout.mesh}: {len(layout.devices)} of {layout.mesh.size} devices"]
    lines.append(_table([name, str(t.shape), t.dtype.name] for name, t in layout.tensors.items()))
    rows = []
    for shard in (shard for shard in layout.shards if shard.round == 0):
        boxes = layout.boxes(shard)
        rows.append(
            [f"device {shard.device}", *(_part(layout, n, boxes.get(n)) for n in layout.tensors)]
        )
    lines += ["", _table(rows)]
    merges = [merge for merge in layout.merges if merge.round == 0]
    if merges:
        rows = [
            [
                f"device {merge.device}",
                f"merges {_part(layout, merge.result, merge.box)}",
                f"from devices {_numbers(layout.shards[index].device for index in merge.shards)}",
            ]
            for merge in merges
        ]
        lines += ["", _table(rows)]
    if layout.rounds > 1:
        lines += [
            "",
            f"This is the first of {layout.rounds} rounds, which bound the memory in use.",
        ]
    return "\n".join(lines)


def draw(layout: Layout, path: str | os.PathLike | None) -> Any:
    """One panel for each array, along the two axes that are cut most, with the devices named."""
    names = list(layout.tensors)
    columns, rows = min(len(names), PANELS_IN_ROW), ceil_div(len(names), PANELS_IN_ROW)
    figure = new_figure((3.6 * columns, 3.4 * rows))
    figure.suptitle(f"{layout.op} on {layout.mesh}: the devices that hold each part")
    for index, name in enumerate(names):
        _panel(figure.add_subplot(rows, columns, index + 1), layout, name)
    if path is not None:
        figure.savefig(path)
    return figure


def _panel(axes: Any, layout: Layout, name: str) -> None:
    tensor = layout.tensors[name]
    held = [(shard.device, layout.boxes(shard)) for shard in layout.shards]
    held += [(merge.device, layout.inputs(merge)) for merge in layout.merges]
    # A leading axis of 1 lets a vector be drawn as a row.
    parts = [(device, (range(1), *boxes[name])) for device, boxes in held if name in boxes]
    shape, labels = (1, *tensor.shape), (None, *tensor.axes)
    by_cuts = sorted(range(len(shape)), key=lambda axis: len({box[axis] for _, box in parts}))
    down, across = sorted(by_cuts[-2:])
    flat = {index: (box[down], box[across]) for index, (_, box) in enumerate(parts)}
    regions = defaultdict(list)
    for cell, owners in cells(flat):
        regions[tuple(sorted({parts[index][0] for index in owners}))].append(cell)
    for number, (devices, region) in enumerate(regions.items()):
        for rows, columns in region:
            style = {"facecolor": f"C{number % 10}", "linewidth": 0, "alpha": 0.45}
            axes.fill_between([columns.start, columns.stop], rows.start, rows.stop, **style)
        rows, columns = _filled_box(region) or region[len(region) // 2]
        centre = (columns.start + len(columns) / 2, rows.start + len(rows) / 2)
        narrow = len(columns) * 6 < shape[across]
        axes.text(
            *centre, _numbers(devices), ha="center", va="center", size=8, rotation=90 * narrow
        )
    axes.set(title=f"{name} {tensor.shape}", xlim=(0, shape[across]), ylim=(shape[down], 0))
    axes.set(xlabel=labels[across] or "", ylabel=labels[down] or "")
    axes.locator_params(integer=True, nbins=4)


def _filled_box(region: list[Box]) -> Box | None:
    """The box that these disjoint cells make up, if they make one."""
    sides = zip(*region, strict=True)
    box = tuple(range(min(s.start for s in side), max(s.stop for s in side)) for side in sides)
    return box if volume(box) == sum(map(volume, region)) else None


def _part(layout: Layout, name: str, box: Box | None) -> str:
    """Such as "a[0:64, :] (64, 256)"."""
    if box is None:
        return ""
    pairs = zip(box, layout.tensors[name].shape, strict=True)
    index = ", ".join(":" if len(s) == size else f"{s.start}:{s.stop}" for s, size in pairs)
    return f"{name}[{index}] {shape_of(box)}"


def _numbers(devices: Iterable[int]) -> str:
    """Such as "0, 2", or for a long and regular list "0, 2, ..., 14"."""
    listed = sorted(set(devices))
    if len(listed) > 4 and listed == list(range(listed[0], listed[-1] + 1, listed[1] - listed[0])):
        return f"{listed[0]}, {listed[1]}, ..., {listed[-1]}"
    return ", ".join(map(str, listed))


def _table(rows: Iterable[list[str]]) -> str:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=10_000, markup=False, color_system=None, force_jupyter=False).print(
        table
    )
    return "\n".join(f"  {line}".rstrip() for line in text.getvalue().splitlines())
