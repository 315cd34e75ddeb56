"""One launch that a test of the library asks for, and that test's verdict on its results."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.chips import chip_named
from nki_kernels.sim.launch import launch
from nki_kernels.sim.trace import Trace

from .suite import Suite, quietly

_ALIASED = ".must_alias_input"


@dataclass(frozen=True)
class Trial:
    suite: Suite
    request: Any
    """The library's `KernelArgs`."""

    @property
    def kernel(self) -> Callable[..., Any]:
        return getattr(self.request.kernel_func, "func", self.request.kernel_func)

    @property
    def arguments(self) -> dict[str, Any]:
        given = self.request.kernel_input or {}
        return {name.removesuffix(_ALIASED): value for name, value in given.items()}

    def run(self, values: bool = True) -> tuple[Any, Trace]:
        """The outputs and the trace, on the chip and the cores that the test names."""
        options = self.request.compiler_input
        chip = chip_named(options.platform_target.get_compile_target())
        with quietly():
            return launch(
                self.kernel, self.arguments, chip, options.logical_nc_config, values=values
            )

    def mismatches(self, outputs: Any) -> list[str]:
        """The outputs that miss the library's reference, at the library's tolerance."""
        golden = self.request.validation_args.golden_output
        with quietly():
            expected = getattr(golden, "golden", golden)
        names = list(getattr(golden, "output_ndarray", golden))
        actual = dict(
            zip(names, outputs if isinstance(outputs, tuple) else (outputs,), strict=True)
        )
        if not expected:
            raise ValueError("this test of the library has no reference")
        reports = {name: io.StringIO() for name in expected}
        with quietly():
            wrong = [n for n in expected if not self._agrees(actual[n], expected[n], reports[n])]
        return [f"{name}: {reports[name].getvalue().strip()}" for name in wrong]

    def _agrees(self, actual: np.ndarray, expected: Any, report: io.StringIO) -> bool:
        if hasattr(expected, "validator"):
            return expected.validator(report).validate(actual.reshape(-1).view(np.uint8))
        limits = self.request.validation_args
        return self.suite.module("test.integration.nkilib.utils.comparators").maxAllClose(
            actual.astype(np.float32).reshape(expected.shape),
            expected.astype(np.float32),
            limits.relative_accuracy,
            limits.absolute_accuracy,
            verbose=1,
            logfile=report,
        )
