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

    def __getitem__(self, lnc: int) -> "Kernel":
        return Kernel(self.source, lnc)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with using(lnc=self.lnc):
            settings = current()
        arguments = arguments_for(self.source, args, kwargs)
        call = Launch(self.source, arguments, settings.chip, settings.lnc, settings.device)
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
    call = on_host(call)
    if mode == "baremetal":
        from .device import run_on_chip

        return run_on_chip(call)
    if mode == "sdk-simulator":
        from .sdk import run_sdk_simulator

        return run_sdk_simulator(call)
    function = call.source.function(simulated=True)
    arguments = call.bound(function)
    return launch(function, arguments, call.chip, call.lnc, progress=launches.note_progress)[0]
