"""What the two cores of a pair may share, and what would race or hang."""

import threading

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

MINE = "nl.full((1, 8), core + 1, float32)"
BARRIER = "nisa.core_barrier(t, (0, 1))"
SWAP = "nisa.sendrecv({0}, {0}, 1 - core, 1 - core, 0)"
SYNC = SWAP.format("sb(1, 8)")
ZEROS = "nl.zeros((1, 8), float32)"


@pytest.fixture(params=["trn2", "trn3"])
def pair(run, request):
    threads = threading.active_count()
    yield lambda body, *arrays: run(body, *arrays, target=request.param, lnc=2)
    assert threading.active_count() == threads


def test_each_core_writes_its_part(pair):
    result = pair(f"t = shared(nl.num_programs(), 8); t[core:core + 1] = {MINE}; return t")
    np.testing.assert_array_equal(result[:, 0], [1, 2])


def test_a_barrier_makes_the_other_cores_writes_visible(pair):
    result = pair(f"""
        t, swapped = shared(2, 8), shared(2, 8)
        t[core:core + 1] = {MINE}
        {BARRIER}
        swapped[core:core + 1] = nl.load(t[1 - core:2 - core])
        {BARRIER}
        t[1 - core:2 - core] = nl.zeros((1, 8), float32)
        return swapped
    """)
    np.testing.assert_array_equal(result[:, 0], [2, 1])


def test_sendrecv_swaps_tiles_again_and_again(pair):
    result = pair(f"""
        t, mine, theirs = shared(2, 8), {MINE}, sb(1, 8)
        for _ in range(3):
            nisa.sendrecv(mine, theirs, 1 - core, 1 - core, 0)
            nisa.scalar_tensor_tensor(mine, mine, nl.multiply, 10.0, nl.add, theirs)
        t[core:core + 1] = mine
        return t
    """)
    np.testing.assert_array_equal(result[:, 0], [1632, 2361])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"t = shared(1, 8); t[...] = {MINE}", "cores 0 and 1 race on dst"),
        (f"t = shared(1, 8)\nif core: nl.load(t)\nelse: t[...] = {MINE}", "what core 0 wrote"),
        (f"t = shared(1, 8)\nif core: t[...] = {MINE}\nelse: nl.load(t)", "race on dst"),
        (
            f"t, u = shared(1, 8), shared(1, 8)\nif not core: u[...] = {MINE}\n"
            f"{BARRIER}\nif core: nl.load(u)",
            "what core 0 wrote",
        ),
        (f"t = shared(1, 8)\nif core == 0: {BARRIER}", "core 0 would hang"),
        (f"t = shared(1, 8)\nif core == 1: {BARRIER}", "core 1 would hang"),
        (f"t = shared(1, 8)\nfor _ in range(1 + core): {BARRIER}", "core 1 would hang"),
        (f"t = [shared(1, 8), shared(1, 8)][core]; {BARRIER}", "different tensors"),
        (f"t = shared(1, 8)\nif core: {BARRIER}\nelse: {SWAP.format('sb(1, 8)')}", "would hang"),
        (f"if core == 0: {SWAP.format('sb(1, 8)')}", "core 0 would hang"),
        (SWAP.format("sb(1, 8 + core)"), "would hang"),
        ("nisa.sendrecv(sb(1, 8), sb(1, 8), core, core, 0)", "both ranks must be 1"),
        ("nisa.sendrecv(sb(1, 8), sb(1, 4), 1 - core, 1 - core, 0)", "one shape and dtype"),
        (SWAP.format("product()"), "src must be a tensor in sbuf"),
        (
            "nisa.sendrecv(sb(1, 257), sb(1, 257), 1, 1, 0, nisa.dma_engine.gpsimd_dma)",
            "up to 256 elements",
        ),
        ("nisa.core_barrier(shared(1, 8), (0,))", r"cores must be \(0, 1\)"),
        ("t = sb(1, 8); nisa.sendrecv_compute(t, t, 1, 1, nl.multiply)", "reduce_op can't be"),
        (
            "nisa.sendrecv_compute(sb(1, 8), hbm(1, 8), 1, 1, nl.add)",
            "dst must be a tensor in sbuf",
        ),
        (f"t = shared(1, 8); t[...] = {ZEROS} if core else {MINE}", "core 1 zeroes a result"),
        (f"t = shared(1, 8); t[...] = {ZEROS}; t[...] = {MINE}; {BARRIER}", "zeroes a result"),
        (f"t = shared(1, 8); {SYNC}\nif core: nl.load(t)\nelse: t[...] = {MINE}", "race on dst"),
        ("shared(1, 8 + core)", "allocate alike"),
        ("if core: shared(1, 8)", "same allocations"),
        ("return hbm(1, 8)", "must be allocated in shared_hbm"),
    ],
)
def test_errors(pair, body, message):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*{message}"):
        pair(body)


def test_cores_that_do_not_divide_their_work_warn(pair):
    with pytest.warns(nk.KernelWarning, match="both write the same values"):
        pair("return out(sb(8, 8))")


@pytest.mark.parametrize(
    ("body", "message", "expected"),
    [
        ("t[...] = sb(1, 8); nl.load(t)", "reads what both cores wrote alike", 1),
        (f"if core: nl.load(t)\nelse: t[...] = {ZEROS}", "reads what core 0 zeroed", 0),
        (f"t[...] = {ZEROS}; t[...] = sb(1, 8)", "both end with the same values", 1),
        (f"t[...] = {MINE} if core else {ZEROS}", "core 0 must have zeroed it first", 2),
        (
            f"if core: t[...] = {ZEROS}\n{BARRIER}\nnl.load(t)\n{SYNC}\nif core: t[...] = {MINE}",
            "only a sendrecv follows core 0's read",
            2,
        ),
        (f"if core: t[...] = {MINE}\nnisa.core_barrier(sb(1, 1), (0, 1))", "in shared_hbm", 2),
        (f"if core: t[...] = {MINE}\nnisa.core_barrier(hbm(1, 1), (0, 1))", "in shared_hbm", 2),
    ],
)
def test_what_the_kernels_of_aws_rely_on_warns(pair, body, message, expected):
    with pytest.warns(nk.KernelWarning) as caught:
        result = pair(f"t = shared(1, 8)\n{body}\nreturn t")
    assert (result == expected).all()
    assert any(message in str(warning.message) for warning in caught)


def test_a_shared_fill_does_not_excuse_reading_the_other_cores_result(pair):
    body = f"""
        t = shared(1, 8); t[...] = {ZEROS}; {SYNC}
        if core: t[...] = {MINE}
        else: nl.load(t)
    """
    with pytest.raises(nk.KernelError, match="reads what core 1 wrote"):
        pair(body)


@pytest.mark.parametrize("writer", [0, 1])
def test_writing_an_argument_that_the_other_core_reads(pair, writer):
    given = np.zeros((2, 8), np.float32)
    body = (
        f"t = a\nif core != {writer}: nl.load(t[0:1])\n{{}}\nif core == {writer}: t[{{}}] = {MINE}"
    )
    with pytest.raises(nk.KernelError, match="no core_barrier"):
        pair(body.format("", "0:1"), given)
    for between, row in (("", 1), (BARRIER, 0)):
        result = pair(body.format(between, f"{row}:{row + 1}") + "\nreturn t", given)
        assert (result[row] == writer + 1).all()
    assert not given.any()


@pytest.mark.parametrize("buffer", ["sbuf", "private_hbm"])
@pytest.mark.parametrize(("op", "expected"), [("add", 3), ("maximum", 2), ("minimum", 1)])
def test_sendrecv_compute_gives_both_cores_the_result(pair, buffer, op, expected):
    result = pair(f"""
        t, mine = shared(2, 8), nl.ndarray((1, 8), float32, nl.{buffer})
        mine[...] = {MINE}
        nisa.sendrecv_compute(mine, mine, 1 - core, 1 - core, nl.{op})
        t[core:core + 1] = mine
        return t
    """)
    assert (result == expected).all()


def test_a_barrier_of_one_core_warns(run):
    with pytest.warns(nk.KernelWarning, match="leave it out at LNC 1"):
        run("nisa.core_barrier(shared(1, 8), (0,))")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_core_frees_the_other(pair, failing):
    with pytest.raises(AssertionError, match="stop"):
        pair(f"t = shared(1, 8); {BARRIER}; assert core != {failing}, 'stop'; {BARRIER}")


@pytest.mark.parametrize("body", [f"t = shared(1, 8); {BARRIER}", SWAP.format("sb(1, 8)")])
def test_one_core_cannot_meet_another(run, body):
    with pytest.raises(nk.KernelError, match="would hang at LNC 1"):
        run(body)
    with pytest.raises(nk.KernelError, match="needs trn2"):
        run(body, target="trn1")
