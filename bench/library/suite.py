"""The library's tests, imported against our simulator and cut off from AWS's test machines."""

import contextlib
import inspect
import io
import itertools
import random
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np

from nki_kernels.sim.importer import import_simulated

from ..peers import Peers, new_folder
from .marks import Row, mark, marks_of, param, rows

RANGE = "range_test_options"
"""The argument in which the older tests get their sizes."""
_INERT = "from unittest.mock import MagicMock\n\ndef __getattr__(name):\n    return MagicMock\n"
_DTYPES = f"from {__package__}.dtypes import *\n"
_STAND_INS = {
    "pytest.py": f"from {__package__}.marks import *\n",
    "neuron_dtypes.py": _DTYPES,
    "neuronxcc/__init__.py": "",
    "neuronxcc/starfish/support/dtype.py": _DTYPES,
    "allpairspy.py": _INERT,
    "plotext.py": _INERT,
    "test/utils/test_orchestrator.py": _INERT,
    "test/utils/metrics_collector.py": _INERT,
    "test/utils/metrics_emitter.py": _INERT,
    "test/utils/metadata_loader.py": _INERT,
}
"""For the SDK's packages, and the code that reaches AWS's machines. No kernel or test changes."""


class Suite:
    """One commit of the library."""

    def __init__(self, tree: Path) -> None:
        self.root = new_folder()
        shutil.copytree(tree / "src/nkilib_src", self.root / "nkilib_src")
        shutil.copytree(tree / "test", self.root / "test")
        for file, text in _STAND_INS.items():
            (self.root / file).parent.mkdir(parents=True, exist_ok=True)
            (self.root / file).write_text(text, encoding="utf-8")

    def module(self, name: str) -> ModuleType:
        with quietly():
            return import_simulated(str(self.root), name)

    def test(self, reference: str) -> Callable[..., None]:
        """The test that "core/cumsum/test_cumsum:test_cumsum_fast" names."""
        file, _, name = reference.partition(":")
        module = self.module(f"test.integration.nkilib.{file.replace('/', '.')}")
        for owner in vars(module).values():
            if inspect.isclass(owner) and name in vars(owner):
                return getattr(owner(), name)
        return getattr(module, name)

    def run(
        self,
        test: Callable[..., None],
        arguments: dict[str, Any],
        target: str,
        execute: Callable[[Any], None],
    ) -> None:
        """Run a test, which hands each launch to `execute` as it would to its test manager."""
        common = self.module("test.utils.common_dataclasses")
        manager = MagicMock(execute=execute, trace_mode=common.TraceMode.Simulator)
        fixtures = {
            "test_manager": manager,
            "platform_target": common.Platforms(target),
            "trace_mode": manager.trace_mode,
            "collector": MagicMock(),
            "emitter": MagicMock(),
            "request": SimpleNamespace(node=MagicMock(), config=MagicMock()),
            "is_negative_test_case": False,
        }
        wanted = inspect.signature(test).parameters
        with quietly():
            test(**{name: fixtures[name] for name in wanted if name in fixtures} | arguments)


@cache
def suite_at(peers: Peers, commit: str) -> Suite:
    return Suite(peers.tree_at("nki-library", commit))


def table(test: Callable[..., None]) -> list[dict[str, Any] | None]:
    """The arguments of each row of a test's table; None where it is not expected to pass."""
    marks = marks_of(test)
    tables = [rows(*mark.args) for mark in marks if mark.name == "parametrize"]
    if ranges := getattr(test, "range_test_config", None):
        tables.append(_listed_ranges(ranges))
    return [
        None
        if any(mark.expects_no_pass for mark in marks + sum((row.marks for _, row in parts), ()))
        else {name: value for arguments, _ in parts for name, value in arguments.items()}
        for parts in itertools.product(*tables)
    ]


def _listed_ranges(config: Any) -> list[tuple[dict[str, Any], Row]]:
    """The rows that the library's older tests list by hand. Those that they draw are left out."""
    ranges = config.global_tensor_configs
    return [
        ({RANGE: case}, param(marks=mark.xfail if case.is_negative_test_case else ()))
        for generator in ranges.custom_generators or ()
        if type(generator).__name__ == "RangeManualGeneratorStrategy"
        for case in generator.generate_ranges(ranges, config.additional_params)
    ]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The library logs to standard output, and draws from the global generators."""
    import torch

    states = random.getstate(), np.random.get_state()
    with contextlib.redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
