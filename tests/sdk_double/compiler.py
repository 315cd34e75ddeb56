"""The double of `nki`: `jit`, `simulate`, and a NEFF that is a note of what was compiled."""

import dataclasses
import functools
import hashlib
import inspect
import os
import pickle
import signal
from pathlib import Path

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.chips import chip_named
from nki_kernels.errors import KernelError
from nki_kernels.runtime.call import Launch, Record
from nki_kernels.runtime.source import find_source
from nki_kernels.sim.launch import launch
from nki_kernels.sim.records import NKIObject
from tests.sdk_double.host import Host, NrtError

TARGETS = ("trn1", "inf2", "gen2", "trn2", "gen3", "trn3", "gen4")


class NCCError(Exception):
    pass


class Kernel:
    """`kernel[lnc](...)` compiles, leaves the NEFF in `artifacts`, and then runs it."""

    def __init__(self, func, artifacts, lnc=1):
        self.func, self._artifacts, self._lnc = func, artifacts, lnc

    def __getitem__(self, lnc):
        assert lnc in (1, 2)
        return Kernel(self.func, self._artifacts, lnc)

    def __call__(self, *args, **kwargs):
        from tests.sdk_double import runtime

        if os.environ.get("NKI_SIMULATOR") == "1":
            return simulate(self)(*args, **kwargs)
        host = Host()
        call = self._call(args, kwargs, default_target=host["chip"] if host["chips"] else None)
        neff = self._compile(host, call)
        started = runtime.start()
        started.accept(read_neff(neff))
        return _as_list(started.execute(call, core_id=0))

    def _call(self, args, kwargs, default_target):
        target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", default_target)
        assert target in TARGETS, f"no target: {target!r}"
        given = inspect.signature(self.func).bind(*args, **kwargs).arguments
        arguments = {name: _checked(name, value) for name, value in given.items()}
        module, file = self.func.__module__, self.func.__code__.co_filename
        place = module if module.startswith("nki_kernels.") else file
        source = find_source(f"{place}:{self.func.__name__}")
        return Launch(source, arguments, chip_named(target), self._lnc, 0)

    def _compile(self, host, call):
        flags = os.environ.get("NEURON_CC_FLAGS", "")
        host.log("compile", kernel=call.source.name, target=call.chip.name, flags=flags)
        failing, message = host["compile_error"] or (None, None)
        if failing is not None and failing in call.source.name:
            print("neuronx-cc: running the backend", flush=True)
            raise NCCError(message)
        body = pickle.dumps(call.shapes())
        neff = hashlib.sha256(body).digest() + body
        if self._artifacts:
            folder = Path(self._artifacts)
            folder.mkdir(exist_ok=True)
            assert not any(folder.iterdir()), "the artifacts folder must be fresh"
            (folder / "kernel.neff").write_bytes(neff[:40] if host["compiler_killed"] else neff)
        if host["compiler_killed"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return neff


def simulate(kernel):
    assert isinstance(kernel, Kernel)

    def simulated(*args, **kwargs):
        call = kernel._call(args, kwargs, default_target="trn3")
        Host().log("simulate", target=call.chip.name, lnc=call.lnc)
        return _as_list(evaluate(call))

    return simulated


def read_neff(neff):
    if hashlib.sha256(neff[32:]).digest() != neff[:32]:
        raise NrtError("NRT Error NRT_FAILURE(1): Failed to load model")
    return pickle.loads(neff[32:])


def evaluate(call):
    """The kernel's outputs. The double has every instruction of our simulator, and one more."""
    function = call.source.function(simulated=False).func
    try:
        return launch(function, call.bound(function), call.chip, call.lnc)[0]
    except KernelError as error:
        raise NCCError(str(error)) from None


def outputs_of(call):
    """Their `Spec`s, and for each the name of the argument that it is, or None.

    A compiler traces a loop's body once. Where our simulator needs a count, it gets zeros.
    """
    try:
        return _traced_outputs(call)
    except KernelError as error:
        if "[unbounded-loop]" not in str(error):
            raise NCCError(str(error)) from None
    specs = {name: x for name, x in call.arguments.items() if isinstance(x, Spec)}
    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in specs.items() if x.dtype == "i4"}
    return _traced_outputs(dataclasses.replace(call, integers=zeros))


def _traced_outputs(call):
    function, names = call.source.function(simulated=False).func, []

    @functools.wraps(function)
    def watched(**given):
        made = function(**given)
        outputs = made if isinstance(made, tuple | list) else [made]
        names[:] = [next((name for name in given if given[name] is x), None) for x in outputs]
        return made

    specs, _ = launch(watched, call.bound(function), call.chip, call.lnc, values=False)
    return specs if isinstance(specs, tuple) else (specs,), names


def _as_list(result):
    return list(result) if isinstance(result, tuple) else result


def _checked(name, value):
    if isinstance(value, NKIObject):
        fields = {key: _checked(f"{name}.{key}", item) for key, item in vars(value).items()}
        plain = type(value).__bases__[0]
        if issubclass(plain, NKIObject):
            return Record(type(value).__name__, tuple(fields.items()))
        # The derived class has no name to be pickled by, and the simulator takes the plain one.
        record = object.__new__(plain)
        vars(record).update(fields)
        return record
    if type(value) is np.ndarray:
        assert value.ndim > 0, f"{name} is a 0-d array"
    elif type(value) is tuple:
        return tuple(_checked(name, item) for item in value)
    else:
        assert type(value) in (type(None), bool, int, float, str), f"{name} is a {type(value)}"
    return value
