"""Device time from `neuron-explorer`, for an SDK in which no NEFF runtime imports."""

import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nki_kernels.runtime import sdk
from nki_kernels.runtime.call import ALIASED, Launch
from nki_kernels.runtime.worker import environment

PROGRAMS = ("neuron-explorer", "neuron-profile")
"""The profiler's name, and its older one."""


def explore(
    call: Launch, neff: Path, core: int, warmup: int, iters: int, trace: Path | None
) -> list[float]:
    """Microseconds of `iters` runs, each captured after its own warm-up. The last is `trace`."""
    program = sdk.find_program(*PROGRAMS)
    if program is None:
        raise RuntimeError(
            "timing a kernel needs nrtpy, nki.runtime or neuron-explorer, and none is here: "
            "install the system package aws-neuronx-tools"
        )
    nth = max(2, warmup + 1)
    with tempfile.TemporaryDirectory(prefix="nki-kernels-") as scratch:
        folder = Path(scratch)
        profile = folder / f"profile_exec_{nth}.ntff"
        capture = [program, "capture", "-n", str(neff), "-s", "profile.ntff"]
        capture += [f"--num-exec={nth}", f"--profile-nth-exec={nth}", *_saved_inputs(call, folder)]
        view = [program, "view", "-n", str(neff), "-s", profile.name]
        view += ["--output-format=summary-json"]
        durations = []
        for _ in range(iters):
            profile.unlink(missing_ok=True)
            _run(capture, folder, environment(call, core))
            if not profile.exists():
                raise RuntimeError(f"{Path(program).name} capture did not write {profile.name}")
            durations.append(total_time_us(_run(view, folder, environment(call, core))))
        if trace is not None:
            shutil.copyfile(profile, trace)
    return durations


def total_time_us(output: str) -> float:
    """The time in a `summary-json` view, which may follow log lines; the longest of several."""
    try:
        start = 0 if output.startswith("{") else output.index("\n{") + 1
        view, _ = json.JSONDecoder().raw_decode(output, start)
        summaries = [view] if "total_time" in view else view.values()
        seconds = [summary["total_time"] for summary in summaries]
        if all(type(time) in (int, float) and 0 < time < math.inf for time in seconds):
            return float(max(seconds)) * 1e6
    except (ValueError, KeyError, TypeError):
        pass
    raise RuntimeError(f"the profiler's summary has no usable total_time: {output[:300]!r}")


def _saved_inputs(call: Launch, folder: Path) -> list[str]:
    """Pairs of name and file: a kernel's time may depend on its values, as decode's on lengths."""
    pairs = []
    for name, value in call.arguments.items():
        if isinstance(value, np.ndarray):
            value.tofile(folder / f"{name}.bin")
            pairs += [name + ALIASED * (name in call.updated), f"{name}.bin"]
    return pairs


def _run(command: list[str], folder: Path, variables: dict[str, str]) -> str:
    finished = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace"
    )
    if finished.returncode:
        said = (finished.stderr + finished.stdout).strip()
        raise RuntimeError(f"{Path(command[0]).name} {command[1]} failed: {said}")
    return finished.stdout
