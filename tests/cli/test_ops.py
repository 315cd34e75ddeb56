"""The commands that run one op: their options, their check, their limits and their progress."""

import math
import time

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.cli import progress
from nki_kernels.cli.checking import check, compare
from nki_kernels.cli.jobs import Job, Limits, run_job
from nki_kernels.cli.operands import Operands
from tests.cli.running import refusal, run


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "shape", "dtype"),
    [
        ("matmul --shape 130x70x33", [130, 33], "bfloat16"),
        ("matmul --shape 3x9x20x7 --transpose-a --transpose-b --dtype fp16", [3, 9, 7], "float16"),
        ("matmul --shape 9x300x7 --split-k 3 --scale random --residual random", [9, 7], "bfloat16"),
        ("matmul --shape 9x20x7 --dtype fp32 --compute-dtype bf16", [9, 7], "float32"),
        ("matmul --shape 9x20x7 --dtype int8", [9, 7], "int32"),
        ("matmul --shape 9x20x7 --dtype int8 --bias 3", [9, 7], "int32"),
        ("matmul --shape 9x20x7 --dtype int8 --scale 0.5 --mesh 2x2", [9, 7], "float32"),
        ("matmul --shape 9x20x7 --dtype int8 --bias random --out-dtype int32", [9, 7], "int32"),
        ("matmul --shape 9x20x7 --dtype fp8 --out-dtype fp32", [9, 7], "float32"),
        ("matmul --shape 9x256x7 --mesh k=2 --bias random", [9, 7], "bfloat16"),
        ("matmul --shape 0x20x7", [0, 7], "bfloat16"),
        ("matmul --shape 9x0x7", [9, 7], "bfloat16"),
        ("matmul-chain --shape 9x20x30x7 --activation silu", [9, 7], "bfloat16"),
        ("softmax --shape 2x3x50 --dtype fp32", [2, 3, 50], "float32"),
        ("attention --shape 1x4x9x16 --kv-heads 2 --keys 30 --causal", [1, 4, 9, 16], "bfloat16"),
        ("attention --shape 2x1x9x16 --v-dim 5 --transpose-v --mesh 2", [2, 1, 9, 5], "bfloat16"),
        (
            "attention --shape 2x2x40x8 --window 9,none --softcap 5 --bias random --mask random "
            "--segment-ids random --sinks random --lse --dtype fp16",
            [2, 2, 40, 8],
            "float16",
        ),
    ],
)
def test_random_data_matches_the_reference(line, shape, dtype):
    finished = run(f"{line} --json")
    out = finished.json["results"]["out"]
    assert (finished.status, out["ok"], out["shape"], out["dtype"]) == (0, True, shape, dtype)
    assert out["elements"] == math.prod(shape)


def test_the_epilogue_is_applied_in_order():
    for name, array in {"a": np.ones((2, 4)), "b": np.ones((4, 3)), "r": np.eye(2, 3)}.items():
        np.save(name, array)
    np.save("bias.npy", np.array([-5.0, 0, 5]))
    options = "--dtype fp32 --scale 0.5 --bias bias.npy --activation relu --residual r.npy"
    assert run(f"matmul a.npy b.npy {options} -o out.npy").status == 0
    assert np.load("out.npy").tolist() == [[1, 2, 7], [0, 3, 7]]


def test_an_integer_bias_from_a_file_stays_exact():
    np.savez("x.npz", a=np.ones((2, 2), np.int8), bias=np.array([2**25 + 1, 0], np.int64))
    assert run("matmul x.npz:a x.npz:a --bias x.npz:bias -o out.npy").status == 0
    assert np.load("out.npy").tolist() == [[2**25 + 3, 2]] * 2


@pytest.mark.parametrize("files", ["x.npz:v x.npz:m", "x.npz:m x.npz:v", "x.npz:v x.npz:v"])
def test_random_terms_fit_the_product_of_a_vector(files):
    np.savez("x.npz", v=np.ones(3, np.float32), m=np.ones((3, 3), np.float32))
    assert run(f"matmul {files} --scale random --bias random --residual random").status == 0


def test_attention_on_files_writes_the_output_and_the_lse():
    counts = np.arange(8, dtype=np.float32).reshape(1, 1, 8, 1)
    np.savez("qkv.npz", q=0 * counts, k=counts, v=counts, ids=np.array([0] * 6 + [1] * 2))
    line = "attention qkv.npz:q qkv.npz:k qkv.npz:v --window 4 --segment-ids qkv.npz:ids --lse -o"
    assert "use .npz or .safetensors" in refusal(line, "out.npy")
    assert run(line, "out.npz").status == 0
    with np.load("out.npz") as written:
        np.testing.assert_allclose(written["out"].ravel(), [0, 0.5, 1, 1.5, 2.5, 3.5, 6, 6.5], 1e-6)
        np.testing.assert_allclose(np.exp(written["lse"].ravel()), [1, 2, 3, 4, 4, 4, 1, 2], 1e-5)


@pytest.mark.simulator_only
def test_the_text_shows_the_pinned_plan_and_that_the_time_is_modelled():
    text = run("matmul --shape 300x200x100 --plan block_m=128,prefetch=2 --target trn1").out
    for part in (
        "block_m=128",
        "prefetch=2",
        "matches the reference",
        "modelled, for trn1 at LNC 1",
    ):
        assert part in text


def test_the_seed_decides_the_data():
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        run(f"matmul --shape 4x4x4 --seed {seed} -o {name}.npy")
    assert np.array_equal(np.load("first.npy"), np.load("again.npy"))
    assert not np.array_equal(np.load("first.npy"), np.load("other.npy"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul", "give the files A B, or --shape"),
        ("matmul a.npy --shape 2x2x2", "but not both"),
        ("matmul ~no-such-user/a.npy b.npy", "no such file"),
        ("matmul --shape 2x2", "MxKxN or BATCHxMxKxN"),
        ("matmul --shape=-2x2x2", "whole numbers"),
        ("matmul --shape 2x2x2 --dtype double", "dtype 'double' is unknown"),
        ("matmul --shape 2x2x2 --dtype tf32", "--compute-dtype tf32"),
        ("matmul --shape 2x2x2 --activation swish", "swish"),
        ("matmul --shape 2x2x2 --plan tile=4", "no field 'tile': use "),
        ("matmul --shape 2x2x2 --plan block_m", "name=value"),
        ("matmul --shape 2x2x2 --mesh heads=2", "heads"),
        ("matmul --shape 2x2x2 --seed=-1", "negative"),
        ("matmul --shape 2x2x2 --target trn9", "trn9"),
        ("attention --shape 1x3x8x8 --kv-heads 2", "heads"),
        ("attention --shape 1x1x8x8 --window wide", "LEFT,RIGHT"),
        ("attention q k v --keys 4", "go with --shape"),
        ("matmul --shape 1000000x1000000x1000000", "the limit is 2 GiB"),
        ("matmul --shape 50000000x1x1x1", "the limit is 2,000,000"),
        ("attention --shape 1x1x1000000x8", "the limit is 2,000,000"),
        ("softmax --shape 100000x100000", "the limit is 2 GiB"),
        ("matmul-chain --shape 100000x4096x65536x1024", "the limit is 2,000,000"),
    ],
)
def test_bad_options_and_sizes_past_the_limits_get_one_line(line, message):
    assert message in refusal(line)


@pytest.mark.parametrize("limits", [Limits(nbytes=2), Limits(instructions=2)])
def test_no_limits_lifts_the_limits(limits):
    job = Job("softmax", {"x": Operands().random("x", nk.Spec((2, 2), "float32"))}, {})
    with pytest.raises(ValueError, match="--no-limits"):
        run_job(job, None, limits, as_json=False)
    run_job(job, None, Limits.unless(True), as_json=False)


def test_without_limits_launches_are_counted_on_each_device():
    inputs = {name: Operands().random(name, nk.Spec((1, 8, 128, 8), "float32")) for name in "qkv"}
    with nk.using(lnc=1, max_instructions=200, max_launches=1):
        with pytest.raises(ValueError, match="more than 1 launches"):
            run_job(Job("attention", inputs, {}), None, Limits.unless(True), as_json=False)
        job = Job("attention", inputs, {"mesh": nk.Mesh(heads=8)})
        run_job(job, None, Limits.unless(True), as_json=False)


def test_a_mismatch_is_shown_and_exits_with_1(monkeypatch):
    softmax = nk.softmax

    def halved(x):
        return softmax(x) / 2 if isinstance(x, np.ndarray) else softmax(x)

    monkeypatch.setattr(nk, "softmax", halved)
    finished = run("softmax --shape 2x3 --dtype fp32 -o out.npy")
    assert finished.status == 1
    assert "MISMATCH in 6 of 6 elements" in finished.out
    assert "nothing, since the result is wrong" in finished.out


@pytest.mark.parametrize(
    ("got", "expected", "tolerance", "wrong"),
    [
        (1.1, 1, 0.2, 0),
        (1.3, 1, 0.2, 1),
        (1, 1, 0, 0),
        (np.nan, 1, np.inf, 1),
        (1, np.nan, 1, 1),
        (np.nan, np.nan, np.nan, 0),
        (-np.inf, -np.inf, 0, 0),
        (np.inf, -np.inf, 1, 1),
        (np.inf, 1, 1e9, 1),
        (np.inf, 1e5, np.inf, 0),
        (-np.inf, 1e5, np.inf, 1),
        (np.inf, 65500, np.inf, 0),
        (65440, 65500, np.inf, 0),
        (0, 65500, np.inf, 1),
    ],
)
def test_nan_and_infinity_are_right_only_where_they_belong(got, expected, tolerance, wrong):
    assert compare(np.float16([got]), np.float64([expected]), tolerance).wrong == wrong


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        (
            "matmul",
            {"a": (5, 9), "b": (5, 4), "scale": (9, 1), "bias": (4,)},
            {"transpose_a": True},
        ),
        (
            "matmul",
            {"a": (4, 5), "b": (9, 5), "residual": (4, 9), "bias": (9,)},
            {"transpose_b": True},
        ),
        ("matmul", {"a": (9, 2, 5), "b": (1, 5, 4), "residual": (9, 2, 4)}, {}),
        ("matmul_chain", {"a": (2, 9, 5), "b0": (2, 5, 4), "b1": (4, 3)}, {}),
        ("softmax", {"x": (9, 4)}, {}),
        ("attention", {"q": (1, 6, 3, 4), "k": (1, 3, 5, 4), "v": (1, 3, 5, 4), "sinks": (6,)}, {}),
        (
            "attention",
            {"q": (3, 2, 3, 4), "k": (3, 1, 5, 4), "v": (3, 1, 5, 4), "bias": (3, 5)},
            {},
        ),
    ],
)
def test_checking_in_pieces_sees_each_element_once(op, shapes, options):
    generator = np.random.default_rng(0)
    arguments = {name: generator.standard_normal(shape, "f4") for name, shape in shapes.items()}
    out = np.array(getattr(nk, op)(**arguments, **options))
    out.flat[-1] += 1
    shares = []
    (agreement,) = check(op, arguments | options, [out], shares.append, piece_elements=10)
    assert (agreement.elements, agreement.wrong) == (out.size, 1)
    assert len(shares) > 1
    assert sum(shares) == pytest.approx(1)


def test_a_long_run_tells_a_log_how_far_it_is(capsys):
    log, deadline = "", time.monotonic() + 30
    with progress.showing_progress(line_every_s=0.01) as stages:
        stages.begin("simulating", 200)
        stages.advance(50)
        while "simulating, 25%" not in log and time.monotonic() < deadline:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert "simulating, 25%" in log
