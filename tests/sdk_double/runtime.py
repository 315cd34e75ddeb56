"""The double of `nrtpy`. Signatures are those of its reference pages."""

import dataclasses
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nki_kernels.arrays import Spec
from tests.sdk_double.compiler import evaluate, outputs_of, read_neff
from tests.sdk_double.host import Host, NrtError

ALIASED = ".must_alias_input"
DURATION_MS = 0.25
"""Of every run on the slower core. The other core of a pair reports half of it."""

_started = []


class Runtime:
    """One for each process. It takes every visible core, and its LNC, when it is first used."""

    def __init__(self):
        self.host = Host()
        self.lnc, self.cores = self.host.lnc, self.host.visible_cores()
        if not self.cores:
            raise NrtError("NRT Error NRT_FAILURE(1): no Neuron device")
        self.claims = []
        try:
            for core in self.cores:
                self.claims.append(self.host.claim(core))
        except NrtError:
            self.close()
            raise

    def close(self):
        for claim in self.claims:
            claim.close()

    def core(self, core_id):
        if not 0 <= core_id < len(self.cores):
            raise NrtError("NRT Error NRT_INVALID(2): no such core")
        return self.cores[core_id]

    def accept(self, call):
        if (call.chip, call.lnc) != (self.host.chip, self.lnc):
            raise NrtError("NRT Error NRT_FAILURE(6): Failed to load model")

    def execute(self, call, core_id):
        self.host.log("execute", kernel=call.source.name, core=self.core(core_id), lnc=self.lnc)
        result = evaluate(call)
        if self.host["wrong_results"]:
            first = result[0] if isinstance(result, tuple) else result
            first.flat[-1] += 100
        return result


def start():
    if not _started:
        _started.append(Runtime())
    return _started[0]


def reset():
    while _started:
        _started.pop().close()


class Tensor:
    def __init__(self, array, name, core_id):
        start().core(core_id)
        self._array, self.name, self._core_id = array, name, core_id

    @classmethod
    def from_numpy(cls, array, name=None, core_id=0):
        assert type(array) is np.ndarray
        return cls(array.copy(), name, core_id)

    def numpy(self):
        return self._array.copy()


class Model:
    def __init__(self, call, core_id):
        self._call, self._core_id, self._timed = call, core_id, itertools.count()
        outputs, returned = outputs_of(call)
        self._inputs = {
            k + ALIASED * (k in returned): v
            for k, v in call.arguments.items()
            if isinstance(v, Spec)
        }
        self._outputs = {name or f"output_{i}": outputs[i] for i, name in enumerate(returned)}
        self.input_tensors_info = _info(self._inputs)
        self.output_tensors_info = _info(self._outputs)

    @classmethod
    def load_from_neff(
        cls, neff_path, name=None, core_id=0, cc_enabled=False, rank_id=0, world_size=1
    ):
        call = read_neff(Path(neff_path).read_bytes())
        start().accept(call)
        start().host.log("load", kernel=call.source.name, core=start().core(core_id))
        return cls(call, core_id)

    def __call__(self, inputs, outputs=None, save_trace=False, ntff_name=None):
        self._check(inputs, outputs)
        arguments = self._call.arguments | {
            name.removesuffix(ALIASED): tensor._array for name, tensor in inputs.items()
        }
        call = dataclasses.replace(self._call, arguments=arguments)
        results = start().execute(call, self._core_id)
        results = results if isinstance(results, tuple) else (results,)
        if save_trace:
            Path(ntff_name).write_text("a profile from the double")
        named = dict(zip(self._outputs, results, strict=True))
        if outputs is None:
            return {k: Tensor(_without_dtype(v), k, self._core_id) for k, v in named.items()}
        for name, result in named.items():
            outputs[name]._array[...] = result
        return None

    def benchmark(self, inputs, outputs=None, warmup_iter=5, benchmark_iter=5, mode="device"):
        self._check(inputs, outputs)
        assert mode == "device", "host time is not device time"
        assert benchmark_iter >= 1
        host = start().host
        host.log("benchmark", warmup=warmup_iter, iters=benchmark_iter)
        script = host["durations_ms"] or [[DURATION_MS / 2, DURATION_MS][-start().lnc :]]
        runs = [script[next(self._timed) % len(script)] for _ in range(benchmark_iter)]
        return SimpleNamespace(durations_ms=[duration for run in runs for duration in run])

    def _check(self, inputs, outputs):
        for tensors, specs in ((inputs, self._inputs), (outputs, self._outputs)):
            if tensors is None:
                continue
            found = {name: Spec.of(tensor._array) for name, tensor in tensors.items()}
            if found != specs or any(t._core_id != self._core_id for t in tensors.values()):
                raise NrtError("NRT Error NRT_EXEC_BAD_INPUT(1002): Failed to execute model")


def _info(specs):
    return {k: SimpleNamespace(shape=list(v.shape), size=v.nbytes) for k, v in specs.items()}


def _without_dtype(array):
    return array if array.dtype == np.float32 else array.view(f"V{array.itemsize}")


def exported_by(module):
    """The classes that a module offers, under the names that this host's SDK has for them."""
    home, _, prefix = (Host()["runtime"] or "").partition(":")
    if home != module:
        raise ImportError("libnrt.so.1: cannot open shared object file: No such file or directory")
    return {f"{prefix}Model": Model, f"{prefix}Tensor": Tensor, "NrtError": NrtError}
