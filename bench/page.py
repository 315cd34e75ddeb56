"""Sections as Markdown, and their place in the performance page."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .harness import Section, Table, Target

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "performance.md"


def markdown(section: Section) -> str:
    parts = [f"## {section.title}", section.method.strip()]
    if section.targets:
        parts.append(_grid(("Target", "Figure", "Bound", "Source", ""), _rows(section.targets)))
    parts += [f"![{plot.caption}](figures/{plot.name}.png)" for plot in section.plots]
    parts += [_table(table) for table in section.tables]
    return "\n\n".join(parts) + "\n"


def _rows(targets: Sequence[Target]) -> list[tuple[str, ...]]:
    return [
        (
            target.what,
            target.form.format(target.value),
            f"{'at most' if target.at_most else 'at least'} {target.form.format(target.bound)}",
            target.source,
            "met" if target.met else "**missed**",
        )
        for target in targets
    ]


def _table(table: Table) -> str:
    return f"{table.caption}\n\n{_grid(table.columns, table.rows)}"


def _grid(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    cells = [[str(cell).replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def draw(section: Section) -> None:
    """Save the section's plots beside the page."""
    (DOCS / "figures").mkdir(exist_ok=True)
    for plot in section.plots:
        figure = Figure(figsize=plot.size, layout="constrained")
        plot.draw(figure)
        figure.suptitle(plot.caption, fontsize="medium")
        figure.savefig(DOCS / "figures" / f"{plot.name}.png", dpi=110)


def publish(name: str, section_text: str) -> None:
    """Put a benchmark's Markdown in the page, in place of its last."""
    begin, end = f"<!-- bench {name} -->", f"<!-- end {name} -->"
    block, text = f"{begin}\n{section_text}{end}", PAGE.read_text(encoding="utf-8")
    old = re.search(f"{begin}.*{end}", text, re.DOTALL)
    text = text.replace(old[0], block) if old else f"{text}\n{block}\n"
    PAGE.write_text(text, encoding="utf-8")
