"""Running and timing one launch on a chip. Nothing here has a way back to a simulator."""

import contextlib
import math
import os
import tempfile
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nki_kernels.errors import KernelError
from nki_kernels.runtime import machine, sdk
from nki_kernels.runtime.call import ALIASED, Launch
from nki_kernels.runtime.explorer import explore
from nki_kernels.runtime.neffs import compiled, compiler_flags
from nki_kernels.runtime.profiling import outputs_of
from nki_kernels.runtime.settings import current
from nki_kernels.runtime.worker import call_in_worker


class OtherHardwareError(RuntimeError):
    """The launch is for another chip, LNC or core than this process has."""


@dataclass(frozen=True)
class _Loaded:
    model: Any
    outputs: Any
    """A `Spec` or a tuple of them; None if our simulator can't follow the kernel."""


class _Core:
    """A logical core, which runs one launch at a time, and the kernels that are loaded on it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loaded: OrderedDict[Hashable, _Loaded] = OrderedDict()


_cores: defaultdict[int, _Core] = defaultdict(_Core)
_process_lock = threading.Lock()


def require_chip() -> None:
    """Raise a RuntimeError that says what is missing, unless there is a chip and an SDK for it."""
    missing = []
    if not machine.chips_present():
        missing.append(
            "baremetal mode needs a Trainium chip, and this machine has none (no /dev/neuron0): "
            "use a trn1, trn2 or trn3 instance with the Neuron driver, or the simulator"
        )
    try:
        sdk.require_compiler()
    except RuntimeError as error:
        missing.append(str(error))
    if missing:
        raise RuntimeError("; also, ".join(missing))


def require_hardware(call: Launch) -> None:
    """Refuse, before compiling, a launch that this process's cores could not run."""
    require_chip()
    sdk.require_frontend_for(call.source)
    present = machine.detected_chip() or call.chip
    if present != call.chip:
        raise OtherHardwareError(
            f"the target is {call.chip.name}, but this machine's chip is {present.name}: "
            f"use that target, and check {sdk.TARGET_VARIABLE}"
        )
    configured = os.environ.get(sdk.LNC_VARIABLE, "").strip()
    if configured not in ("", str(call.lnc)):
        raise OtherHardwareError(
            f"the launch is for LNC {call.lnc}, but this process's runtime has LNC {configured}: "
            f"use lnc={configured}, or start a process with {sdk.LNC_VARIABLE}={call.lnc}"
        )
    cores = machine.logical_cores(call.chip, call.lnc)
    if call.device >= cores:
        raise OtherHardwareError(
            f"the launch is for core {call.device}, but this process has {cores} logical cores: "
            "use fewer devices, or widen NEURON_RT_VISIBLE_CORES"
        )


def run_on_chip(call: Launch) -> Any:
    """The kernel's result: an array, or a tuple of them."""
    with _core_for(call) as core:
        runtime = sdk.neff_runtime()
        if runtime is None:
            return _run_in_worker(call)
        loaded = _load(call, core, runtime)
        with _explained(call):
            inputs, outputs = _tensors(call, loaded, runtime)
            allocated = loaded.model(inputs, outputs)
            return _results(outputs or allocated, loaded)


def time_on_chip(call: Launch, warmup: int, iters: int, trace: Path | None = None) -> list[float]:
    """Device time of each of `iters` runs in microseconds, and a profile in `trace` if given."""
    with _core_for(call) as core:
        runtime = sdk.neff_runtime()
        if runtime is None:
            return explore(call, compiled(call), _host_core(call), warmup, iters, trace)
        loaded = _load(call, core, runtime)
        with _explained(call):
            inputs, outputs = _tensors(call, loaded, runtime)
            # Each physical core reports its own duration, in no stated order. Only by timing
            # one run at a time do we know which belong together.
            runs = [
                loaded.model.benchmark(
                    inputs, outputs, warmup_iter=count, benchmark_iter=1, mode="device"
                )
                for count in [warmup] + [min(warmup, 1)] * (iters - 1)
            ]
            if trace is not None:
                loaded.model(inputs, outputs, save_trace=True, ntff_name=str(trace))
    return [_slower_core_us(run.durations_ms, call.lnc) for run in runs]


@contextlib.contextmanager
def _core_for(call: Launch) -> Iterator[_Core]:
    with _process_lock:
        require_hardware(call)
        # The runtime reads this once, when it starts, so the first launch decides it.
        os.environ[sdk.LNC_VARIABLE] = str(call.lnc)
        core = _cores[call.device]
    with core.lock:
        yield core


def _load(call: Launch, core: _Core, runtime: sdk.NeffRuntime) -> _Loaded:
    key = (call.key, *compiler_flags())
    if key not in core.loaded:
        neff, outputs = compiled(call), _output_specs(call)
        with _process_lock, _explained(call):
            model = runtime.model.load_from_neff(str(neff), core_id=call.device)
        core.loaded[key] = _Loaded(model, outputs)
        while len(core.loaded) > current().max_loaded:
            core.loaded.popitem(last=False)
    core.loaded.move_to_end(key)
    return core.loaded[key]


def _output_specs(call: Launch) -> Any:
    """Shapes and dtypes of the outputs, since the runtime forgets dtypes."""
    try:
        return outputs_of(call)
    except KernelError:
        # AWS's compiler has accepted the kernel, and on a chip it has the last word.
        return None


def _tensors(call: Launch, loaded: _Loaded, runtime: sdk.NeffRuntime) -> tuple[dict, dict | None]:
    """Inputs and outputs on the core, by their names in the NEFF."""

    def placed(name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            raise RuntimeError(f"the NEFF's tensor {name!r} is not one of the kernel's arrays")
        return runtime.tensor.from_numpy(value, name, call.device)

    inputs = {
        name: placed(name, call.arguments.get(name.removesuffix(ALIASED)))
        for name in loaded.model.input_tensors_info
    }
    if loaded.outputs is None:
        return inputs, None
    specs = loaded.outputs if isinstance(loaded.outputs, tuple) else (loaded.outputs,)
    aliases = {name: inputs[name + ALIASED] for name in call.updated if name + ALIASED in inputs}
    specs = specs[: len(specs) - len(aliases)]
    blanks = {f"output_{i}": np.zeros(spec.shape, spec.dtype) for i, spec in enumerate(specs)}
    return inputs, {name: placed(name, blank) for name, blank in blanks.items()} | aliases


def _results(outputs: dict, loaded: _Loaded) -> Any:
    numbered = [name for index in range(len(outputs)) if (name := f"output_{index}") in outputs]
    arrays = tuple(outputs[name].numpy() for name in dict.fromkeys([*numbered, *outputs]))
    if any(array.dtype.name.startswith("void") for array in arrays):
        raise RuntimeError(
            "the runtime has lost an output's dtype, and nk.profile can't follow the kernel to "
            "learn it: run nk.profile to see why"
        )
    return arrays if isinstance(loaded.outputs, tuple) or len(arrays) != 1 else arrays[0]


def _run_in_worker(call: Launch) -> Any:
    with tempfile.TemporaryDirectory(prefix="nki-kernels-") as folder, _explained(call):
        outcome = call_in_worker(call, _host_core(call), Path(folder))
        if outcome.status:
            raise RuntimeError(outcome.output)
    return outcome.result


def _host_core(call: Launch) -> int:
    """The host's number for the core that this process counts as `call.device`."""
    visible = machine.visible_cores()
    return call.device if visible is None else visible[call.device]


def _slower_core_us(durations_ms: list[float], lnc: int) -> float:
    if not 1 <= len(durations_ms) <= lnc or not all(0 < ms < math.inf for ms in durations_ms):
        raise RuntimeError(
            f"the runtime reported {list(durations_ms)} ms for one run at LNC {lnc}, "
            "where a positive time for each core was expected"
        )
    return max(durations_ms) * 1e3


@contextlib.contextmanager
def _explained(call: Launch) -> Iterator[None]:
    """The runtime's errors are little more than a status code: add what ran where."""
    try:
        yield
    except (RuntimeError, ValueError, KeyError, AssertionError) as error:
        raise RuntimeError(
            f"{call.source.name} failed on core {call.device} ({call.chip.name}, LNC {call.lnc}): "
            f"{error}. If another process holds the core, `nki-kernels doctor` names it, "
            "and NEURON_RT_VISIBLE_CORES picks others"
        ) from error
