"""Anyone's NKI kernel as a Python function, in whichever mode is current."""

import dataclasses
import os
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Spec
from ..sim.launch import launch
from . import launches
from .call import Launch, arguments_for, is_array
from .nested import mapped
from .settings import current, using
from .source import Source, find_source


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Call it with numpy arrays. As in NKI, `kernel[n](...)` launches it on `n` cores."""

    source: Source
    lnc: int | None = None
    updated: tuple[str, ...] = ()

    def __getitem__(self, lnc: int) -> "Kernel":
        return dataclasses.replace(self, lnc=lnc)

    def updating(self, *names: str) -> "Kernel":
        """For a kernel that writes these arguments and returns them last: the caller's change."""
        return dataclasses.replace(self, updated=names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with using(lnc=self.lnc):
            settings = current()
        arguments = arguments_for(self.source, args, kwargs)
        updated = tuple(name for name in self.updated if arguments.get(name) is not None)
        where = settings.chip, settings.lnc, settings.device
        call = Launch(self.source, arguments, *where, updated=updated)
        executor = launches.begin(call)
        return executor(call) if executor else run_launch(call, settings.mode)

    def __repr__(self) -> str:
        return f"<kernel {self.source.module}:{self.source.name}>"


def load(reference: str | os.PathLike[str]) -> Kernel:
    """The kernel that "my_kernel.py:my_kernel" or "package.module:function" names."""
    source = find_source(os.fspath(reference))
    source.function(simulated=True)
    return Kernel(source)


def on_host(call: Launch) -> Launch:
    """The call with each array as contiguous numpy memory."""
    arguments = {
        name: mapped(partial(_contiguous, name), value) for name, value in call.arguments.items()
    }
    return dataclasses.replace(call, arguments=arguments)


def _contiguous(name: str, value: Any) -> Any:
    if isinstance(value, Spec):
        raise TypeError(f"{name} is {value}, which has no values: only nk.profile takes a Spec")
    return np.ascontiguousarray(value, value.dtype.newbyteorder("=")) if is_array(value) else value


def run_launch(call: Launch, mode: str) -> Any:
    """The kernel's results. The arrays that it updates are changed where the caller has them."""
    given = {name: call.arguments[name] for name in call.updated}
    call = on_host(call)
    if not given or (mode == "simulator" and all(x.flags.c_contiguous for x in given.values())):
        return _run(call, mode)
    before = {name: call.arguments[name].copy() for name in given}
    copies = {name: array.copy() for name, array in before.items()}
    made = _run(dataclasses.replace(call, arguments=call.arguments | copies), mode)
    results, after = split_updated(made, call)
    # Only changes go back: the memory may also hold another array, or another device's share.
    for name, array in given.items():
        bits = f"u{array.itemsize}"
        new = after[name].view(bits).reshape(array.shape)
        np.copyto(array.view(bits), new, where=new != before[name].view(bits))
    return (*results, *given.values()) if isinstance(made, tuple) else given[call.updated[0]]


def split_updated(made: Any, call: Launch) -> tuple[tuple, dict[str, Any]]:
    """What a kernel has returned, as its new results and its updated arguments by name."""
    made = tuple(made) if isinstance(made, tuple | list) else (made,)
    count = len(made) - len(call.updated)
    return made[:count], dict(zip(call.updated, made[count:], strict=True))


def _run(call: Launch, mode: str) -> Any:
    if mode == "baremetal":
        from .device import run_on_chip

        return run_on_chip(call)
    if mode == "sdk-simulator":
        from .sdk import run_sdk_simulator

        return run_sdk_simulator(call)
    function = call.source.function(simulated=True)
    arguments = call.bound(function)
    options: dict[str, Any] = {"progress": launches.note_progress, "in_place": call.updated}
    return launch(function, arguments, call.chip, call.lnc, **options)[0]
