"""Sections as Markdown, kept in `bench/results`, and what the performance page quotes of them."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .harness import Section, Table, Target

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "performance.md"
QUOTE = re.compile(r"^<!-- (\w+): (.*?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
"""`<!-- NAME: WORDS -->` opens the table of benchmark NAME whose caption starts with WORDS.

`NAME: targets` quotes its targets, and `all: missed targets` those that any benchmark misses.
"""
MISSED = "**missed**"
TARGET_COLUMNS = ("Target", "Figure", "Bound", "Source", "")


def markdown(section: Section) -> str:
    parts = [f"# {section.title}", section.method.strip()]
    if section.targets:
        parts.append(_grid(TARGET_COLUMNS, _rows(section.targets)))
    parts += [f"![{x.caption}](../../docs/figures/{x.name}.png)" for x in section.plots]
    parts += [_table(table) for table in section.tables]
    return "\n\n".join(parts) + "\n"


def _rows(targets: Sequence[Target]) -> list[tuple[str, ...]]:
    return [
        (
            target.what,
            target.form.format(target.value),
            f"{'at most' if target.at_most else 'at least'} {target.form.format(target.bound)}",
            target.source,
            "met" if target.met else MISSED,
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
    """Save the section's plots among the manual's figures."""
    (DOCS / "figures").mkdir(exist_ok=True)
    for plot in section.plots:
        figure = Figure(figsize=plot.size, layout="constrained")
        plot.draw(figure)
        figure.suptitle(plot.caption, fontsize="medium")
        figure.savefig(DOCS / "figures" / f"{plot.name}.png", dpi=110)


def publish(name: str, text: str) -> None:
    """Keep a benchmark's Markdown in place of its last, and bring the page up to date."""
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    PAGE.write_text(requoted(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


def requoted(page: str) -> str:
    """The page with each of its quotations as the results now have it."""

    def quote(found: re.Match[str]) -> str:
        body = _missed() if found[1] == "all" else _quoted_table(found[1], found[2])
        return f"<!-- {found[1]}: {found[2]} -->\n{body}\n<!-- end -->"

    return QUOTE.sub(quote, page)


def _quoted_table(name: str, words: str) -> str:
    text = (RESULTS / f"{name}.md").read_text(encoding="utf-8")
    start = r"(?=\| Target )" if words == "targets" else rf"{re.escape(words)}.*\n\n"
    if found := re.search(rf"^{start}((?:\|.*\n)+)", text, re.MULTILINE):
        return found[1].strip()
    raise LookupError(f"{PAGE.name} quotes a table {words!r}, which benchmark {name} doesn't have")


def _missed() -> str:
    rows = [
        (f"[{file.stem}](../bench/results/{file.name})", *line.split(" | ")[:4])
        for file in sorted(RESULTS.glob("*.md"))
        for line in re.findall(r"^\| (.*) \|$", file.read_text(encoding="utf-8"), re.MULTILINE)
        if line.endswith(MISSED)
    ]
    return _grid(("Benchmark", *TARGET_COLUMNS[:4]), rows) if rows else "No target is missed."
