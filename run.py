"""Run the project from a checkout, in an environment of its own (.venv), made on first use.

python3 run.py matmul --shape 512x1024x768    any command of nki-kernels
python3 run.py test [pytest's arguments]      the tests; add -m slow for the slow ones
python3 run.py lint                           ruff, mypy, and the check of the kernels
python3 run.py bench [--write]                the benchmarks
"""

import compileall
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python")

CORE = ["-e", str(ROOT)]
DEVELOPMENT = ["-e", f"{ROOT}[dev]", "torch==2.13.0"]
TASKS = {
    "test": [["pytest", "-n", "auto", "--dist", "worksteal"]],
    "bench": [["bench"]],
    "lint": [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        ["nki_kernels", "check", "--frontend", "tracer", "--strict", "nki_kernels/kernels"],
    ],
}


def install(requirements: list[str]) -> None:
    """Install them, unless that was done since pyproject.toml last changed."""
    wanted = repr(requirements).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    if not any(ENVIRONMENT.glob("installed-*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, *requirements], stdout=sys.stderr):
        sys.exit("error: pip could not install the dependencies; see its message above")
    # pip compiles nothing of an editable install, and Python may be set to keep no bytecode.
    for folder in ("nki_kernels", "reference", "bench"):
        compileall.compile_dir(ROOT / folder, quiet=2)
    stamp.touch()


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: nki-kernels needs Python 3.11 or later")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] not in TASKS:
        install(DEVELOPMENT if arguments[0] == "model" else CORE)
        return subprocess.call([PYTHON, "-m", "nki_kernels", *arguments])
    install(DEVELOPMENT)
    steps = [[PYTHON, "-m", *step, *arguments[1:]] for step in TASKS[arguments[0]]]
    return max(abs(subprocess.call(step, cwd=ROOT)) for step in steps)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
