"""Stands in for pytest in the library's tests, and keeps their tables where they can be read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

__all__ = ["fixture", "mark", "param", "skip", "xfail"]


class NotExpectedToPass(Exception):
    """The library's own test skips this row, or expects it to fail."""


@dataclass(frozen=True)
class Mark:
    name: str
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]) and not kwargs:
            args[0].marks = (*marks_of(args[0]), self)
            return args[0]
        return Mark(self.name, args, kwargs)

    @property
    def expects_no_pass(self) -> bool:
        return self.name in ("skip", "xfail") or (self.name == "skipif" and bool(self.args[0]))


@dataclass(frozen=True)
class Row:
    values: tuple
    marks: tuple[Mark, ...] = ()
    id: str | None = None


class _Marks:
    def __getattr__(self, name: str) -> Mark:
        return Mark(name)


mark = _Marks()


def param(*values: Any, marks: Mark | Sequence[Mark] = (), id: str | None = None) -> Row:
    return Row(values, (marks,) if isinstance(marks, Mark) else tuple(marks), id)


def fixture(*args: Any, **options: Any) -> Any:
    return args[0] if args else fixture


def skip(reason: str = "") -> NoReturn:
    raise NotExpectedToPass(reason)


xfail = skip


def marks_of(test: Callable[..., Any]) -> tuple[Mark, ...]:
    return getattr(test, "marks", ())


def rows(names: str | Sequence[str], table: Iterable[Any]) -> list[tuple[dict[str, Any], Row]]:
    """The arguments that each row of a `parametrize` gives."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    wrapped = (
        row if isinstance(row, Row) else Row(tuple(row) if len(names) > 1 else (row,))
        for row in table
    )
    return [(dict(zip(names, row.values, strict=True)), row) for row in wrapped]
