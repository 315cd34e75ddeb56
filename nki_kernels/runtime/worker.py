"""One `kernel[lnc](...)` call with AWS's `nki`, in a process of its own.

The SDK reads its settings from the environment when it is imported, and a process keeps the cores
that it has used until it ends. So compiling, and running without a NEFF runtime, happen here.
"""

import dataclasses
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.runtime import sdk
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.nested import mapped

_REQUEST, _RESULT = "request.pickle", "result.pickle"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a call ended. `result` counts only if `status` is 0."""

    status: int
    output: str
    """All that the SDK printed, and the exception if there was one."""
    result: Any = None


def environment(call: Launch, core: int) -> dict[str, str]:
    """What a child process needs in order to use this target, this LNC and only this core."""
    variables = os.environ | {
        sdk.TARGET_VARIABLE: call.chip.name,
        sdk.LNC_VARIABLE: str(call.lnc),
        "NEURON_RT_VISIBLE_CORES": str(core),
        "PATH": sdk.search_path(),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
    }
    # This one turns `kernel[lnc](...)` into a simulation, which must not pass for the chip.
    variables.pop("NKI_SIMULATOR", None)
    return variables


def call_in_worker(call: Launch, core: int, folder: Path) -> Outcome:
    """Make the call, with zeros for each `Spec`. The compiler's files go to folder/artifacts."""
    (folder / _REQUEST).write_bytes(pickle.dumps(call))
    finished = subprocess.run(
        [sys.executable, "-c", f"import sys, {__name__} as worker; sys.exit(worker.serve())"],
        cwd=folder,
        env=environment(call, core) | {"NKI_ARTIFACTS_DIR": str(folder / "artifacts")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    output = finished.stdout.strip()
    if finished.returncode < 0 or not output:
        output = f"{output}\nthe process ended with status {finished.returncode}".strip()
    if finished.returncode:
        return Outcome(finished.returncode, output)
    return Outcome(0, output, pickle.loads((folder / _RESULT).read_bytes()))


def filled(call: Launch) -> Launch:
    """The call with zeros in place of each `Spec`."""
    arguments = {name: mapped(_zeros_for, value) for name, value in call.arguments.items()}
    return dataclasses.replace(call, arguments=arguments)


def _zeros_for(value: Any) -> Any:
    return np.zeros(value.shape, value.dtype) if isinstance(value, Spec) else value


def serve() -> int:
    """The child's side: make the call that is in the current folder."""
    try:
        result = sdk.launch(filled(pickle.loads(Path(_REQUEST).read_bytes())))
    except Exception as error:
        sys.stdout.flush()
        sys.stderr.writelines(traceback.format_exception_only(error))
        return 1
    Path(_RESULT).write_bytes(pickle.dumps(result))
    return 0
