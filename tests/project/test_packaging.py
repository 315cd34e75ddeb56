"""An installed copy works outside the checkout, with only the core dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder, cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    run(sys.executable, "-m", "build", "--wheel", cwd=clone)
    return next((clone / "dist").glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_types_licence_and_no_stray_top_level_name(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "nki_kernels/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    tops = {name.partition("/")[0] for name in names if "dist-info" not in name}
    assert tops == {"nki_kernels", "nki_kernels_reference"}


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_table(wheel, clone):
    expected = {
        f"{package}/{file.relative_to(clone / folder).as_posix()}"
        for package, folder in {
            "nki_kernels": "nki_kernels",
            "nki_kernels_reference": "reference",
        }.items()
        for file in (clone / folder).rglob("*.*")
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected


@pytest.mark.slow
@pytest.mark.parametrize("python", ["python3.11", "python3.13"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_verifies_itself(python, origin, wheel, clone, tmp_path):
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"{python} is not on PATH")
    run(python, "-m", "venv", "environment", cwd=tmp_path)
    scripts = tmp_path / "environment" / "bin"
    requirement = wheel if origin == "wheel" else f"git+{clone.as_uri()}"
    run(scripts / "pip", "install", "--quiet", requirement, cwd=tmp_path)
    run(scripts / "nki-kernels", "verify", "--quick", "--mode", "simulator", cwd=tmp_path)
    assert "torch" not in run(scripts / "pip", "freeze", cwd=tmp_path)
