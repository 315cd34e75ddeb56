"""`nl.NKIObject`, with the liberties that NKI's old parser allowed its subclasses."""

import enum
import functools
import inspect
from typing import Any

from .faults import breach


class _ConstructorSignature:
    """Shows `inspect.signature` a record's `__init__`, which its `__new__` would hide."""

    def __get__(self, instance: Any, cls: Any) -> inspect.Signature:
        return inspect.signature(functools.partial(cls.__init__, None))


class NKIObject:
    """A class attribute without an annotation is a field too, and a field left out is None."""

    __signature__ = _ConstructorSignature()

    def __init_subclass__(cls) -> None:
        if issubclass(cls, enum.Enum):
            return
        annotated = inspect.get_annotations(cls)
        bare = {
            name: Any
            for name, value in cls.__dict__.items()
            if name[0] != "_" and name not in annotated and not hasattr(value, "__get__")
        }
        if bare:
            cls.__annotations__ = annotated | bare
        if cls.__new__ is object.__new__:
            cls.__new__ = staticmethod(_new)  # type: ignore[method-assign]

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    # Only now has `dataclass` made the constructor.
    if hasattr(cls, "__dataclass_fields__") and not hasattr(cls.__init__, "__wrapped__"):
        cls.__init__ = _forgiving(cls.__init__)
    return object.__new__(cls)


def _forgiving(constructor: Any) -> Any:
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]

    @functools.wraps(constructor)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        missing = [name for name in required[len(args) :] if name not in kwargs]
        if missing:
            problem = f"{type(self).__name__} is built without {', '.join(missing)}"
            breach("missing-field", f"{problem}: the old parser gives None, and NKI 0.7 fails")
        constructor(self, *args, **kwargs, **dict.fromkeys(missing))

    return __init__
