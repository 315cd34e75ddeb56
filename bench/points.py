"""Published times, and the third of them that is kept out of the fit."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Point:
    """One kernel at one shape, with its time on a trn2 chip."""

    id: str
    kind: str
    """A "measurement"; one whose LNC is "inferred"; or from nki-library's tests a "table" entry or
    an upper "bound"."""
    repo: str
    commit: str
    path: str
    function: str
    args: dict[str, Any]
    """A list is the shape of an array, and "Enum.MEMBER" a member of one of the kernel's enums."""
    dtype: str
    target: str
    lnc: int
    published_us: float
    confidence: str
    note: str = ""
    compiler_flags: list[str] | None = None
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of the arrays that aren't of `dtype`."""
    block: int = 0
    """In a tutorial page, which of the code blocks that define the function."""
    edits: dict[str, str] = field(default_factory=dict)
    """The replacements that give the variant that was measured."""

    @property
    def family(self) -> str:
        if self.function == "mlp":
            return "prefill MLP" if self.args["batch"] * self.args["seqlen"] > 96 else "decode MLP"
        if "att" in self.path:
            return "attention"
        if self.repo.endswith("nki-library"):
            return "projection" if self.function.endswith("_tkg") else "rows"
        return "matmul"

    @property
    def group(self) -> str:
        """Near copies share a group: an MLP's options barely change its time."""
        if self.function == "mlp":
            return f"{self.family} {self.args['hidden']}x{self.args['intermediate']}"
        return self.id


def listed() -> list[Point]:
    text = Path(__file__).with_name("measurements.json").read_text(encoding="utf-8")
    return [Point(**entry) for entry in json.loads(text)]


def held_out(points: Iterable[Point]) -> set[str]:
    """The ids of every third group in the order of their hashes, within each family and kind."""
    groups: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        groups[point.group].append(point)
    strata: dict[tuple[str, str], list[str]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: hashlib.sha256(group.encode()).digest()):
        strata[min((point.kind, point.family) for point in groups[group])].append(group)
    return {p.id for stratum in strata.values() for group in stratum[1::3] for p in groups[group]}
