"""Our kernels need NKI 0.7's tracer. Users' own kernels go on working with the old parser."""

import os

import numpy as np
import pytest

import nki_kernels as nk
from tests.cli.running import refusal, run
from tests.trainium.helpers import KERNELS, X, assert_doubled, scaled

pytestmark = pytest.mark.simulator_only

INSTALL, UNSET = 'pip install --upgrade "nki>=0.7.0"', "unset NKI_COMPILER_FRONTEND"
OLD_PARSERS = [
    ("0.6.0+4567.gabc", "", "too old", INSTALL),
    ("0.7.0b1", "", "a beta", INSTALL),
    ("0.7.0b1", "standard", "a beta", INSTALL),
    ("0.7.0", "custom", "old parser", UNSET),
    ("0.7.0", "parser", "old parser", UNSET),
    ("0.5.0", "custom", "too old", f"{UNSET}; {INSTALL}"),
]


@pytest.mark.parametrize(("version", "frontend", "cause", "remedy"), OLD_PARSERS)
def test_every_way_to_the_sdk_says_what_to_install_or_unset(
    double, tmp_path, version, frontend, cause, remedy
):
    host = double(version=version)
    os.environ["NKI_COMPILER_FRONTEND"] = frontend
    messages = [refusal("compile --quick"), refusal("verify --report", tmp_path / "report.json")]
    for mode in ("baremetal", "sdk-simulator"):
        messages.append(refusal(f"softmax --shape 4x4 --mode {mode}"))
        with nk.using(mode), pytest.raises(RuntimeError) as raised:
            nk.softmax(X)
        messages.append(str(raised.value))
    with pytest.raises(RuntimeError) as raised:
        nk.benchmark()(nk.softmax)(X)
    doctor = run("doctor")
    for message in (*messages, str(raised.value), doctor.out):
        assert cause in message
        assert remedy in message
    assert doctor.status == 1
    assert not host.events("compile") + host.events("simulate")
    assert nk.simulate(nk.softmax)(X).shape == X.shape


@pytest.mark.parametrize(
    ("version", "frontend"), [("0.7.0+123.gabc", "standard"), ("0.8.0b1", ""), ("nightly", "")]
)
def test_any_later_tracer_serves(double, version, frontend):
    double(version=version, chips=0)
    os.environ["NKI_COMPILER_FRONTEND"] = frontend
    with nk.using("sdk-simulator"):
        assert (nk.softmax(np.zeros((2, 4), np.float32)) == 0.25).all()


@pytest.mark.parametrize(("version", "frontend"), [("0.5.0", ""), ("0.7.0", "custom")])
def test_a_users_own_kernel_runs_with_the_old_parser(double, version, frontend):
    double(version=version)
    os.environ["NKI_COMPILER_FRONTEND"] = frontend
    assert_doubled(scaled())
    with nk.using("sdk-simulator"):
        assert_doubled(scaled())


@pytest.mark.parametrize(
    "line",
    [
        "from nki_kernels.kernels import tiles",
        "from nki_kernels.kernels.tiles import load_block",
        "import nki_kernels.kernels.tiles",
        "import helper",
        "from helper import step",
    ],
)
def test_a_users_kernel_on_the_tile_layer_needs_the_tracer(double, tmp_path, line):
    double(version="0.6.0")
    (tmp_path / "helper.py").write_text("from nki_kernels.kernels import tiles\ndef step(): ...")
    (tmp_path / "mine.py").write_text(f"{line}\n{KERNELS.read_text()}")
    with pytest.raises(RuntimeError, match=r"tile layer .* need 0\.7\.0"):
        nk.load(f"{tmp_path / 'mine.py'}:scaled")(X, 2.0)
