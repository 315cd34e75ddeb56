"""What the two cores of a pair may share, and what would race or hang."""

import threading

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

MINE = "nl.full((1, 8), core + 1, float32)"
BARRIER = "nisa.core_barrier(t, (0, 1))"
SWAP = "nisa.sendrecv({0}, {0}, 1 - core, 1 - core, 0)"


@pytest.fixture(params=["trn2", "trn3"])
def pair(run, request):
    threads = threading.active_count()
    yield lambda body: run(body, target=request.param, lnc=2)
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
        (f"t = hbm(1, 8); {BARRIER}", "data must be a tensor in shared_hbm"),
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
