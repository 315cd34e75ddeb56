"""What the planner chooses, what a caller can pin, and what that does to traffic."""

from dataclasses import asdict, replace

import pytest

import nki_kernels as nk
from nki_kernels.chips import TRN2
from nki_kernels.ops.matmul import matmul_plan
from nki_kernels.ops.matmul.plan import plans
from nki_kernels.ops.matmul.problem import MatmulProblem
from nki_kernels.ops.matmul.schedule import layout_of, schedule

KERNEL = "nki_kernels.kernels.matmul.kernel:matmul_kernel"


def spec(*shape, dtype="bfloat16"):
    return nk.Spec(shape, dtype)


@pytest.fixture(autouse=True)
def one_trn2_core():
    with nk.using(target="trn2", lnc=1):
        yield


def test_pinned_fields_are_kept_and_the_rest_are_chosen():
    pins = nk.MatmulPlan(block_m=256, prefetch=3)
    plan = matmul_plan(spec(1024, 1024), spec(1024, 1024), plan=pins, split_k=2)
    assert (plan.block_m, plan.prefetch, plan.split_k) == (256, 3, 2)
    assert None not in asdict(plan).values()


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "problem",
    [MatmulProblem(300, 1000, 700), MatmulProblem(60, 70, 80, a_batch=(9,), b_batch=(9,))],
)
def test_legal_plans_fit_are_sorted_and_pin_themselves(problem, lnc):
    priced = list(plans(problem, TRN2, lnc, nk.MatmulPlan()))
    assert [each.ns for each in priced] == sorted(each.ns for each in priced)
    assert len({each.plan for each in priced}) == len(priced)
    for plan, *_ in priced[:: 1 + len(priced) // 40]:
        assert layout_of(problem, TRN2, plan).sbuf_bytes <= TRN2.sbuf_bytes
        assert next(plans(problem, TRN2, lnc, plan)).plan == plan


@pytest.mark.parametrize("size", [4096, 16384])
def test_a_plan_that_does_not_fit_is_refused_with_the_bytes(size):
    plan = nk.MatmulPlan(block_m=size, block_n=size, block_k=1024)
    with pytest.raises(ValueError, match=r"needs [\d,]{7,} bytes.*212,984 available"):
        nk.profile(nk.matmul, spec(size, size), spec(size, size), plan=plan)


def test_a_block_past_the_strides_is_refused():
    with pytest.raises(ValueError, match="strides: pin blocks of up to 8192"):
        matmul_plan(spec(1, 8), spec(8, 9000), plan=nk.MatmulPlan(block_n=9000))


@pytest.mark.simulator_only
def test_the_kernel_refuses_a_schedule_with_too_few_buffers():
    problem = MatmulProblem(8, 1024, 8)
    plan = next(plans(problem, TRN2, 1, nk.MatmulPlan(block_k=128, prefetch=2))).plan
    fed = schedule(problem, TRN2, plan, 1.0)
    starved = replace(fed, b=replace(fed.b, buffers=2))
    with pytest.raises((AssertionError, nk.KernelError), match="too few buffers"):
        nk.profile(nk.load(KERNEL), spec(1, 8, 1024), spec(1, 1024, 8), None, None, None, starved)


def test_a_depth_that_would_round_int8_is_refused():
    a, b = spec(8, 4096, dtype="int8"), spec(4096, 8, dtype="int8")
    with pytest.raises(ValueError, match=r"block_k=2048.*at most 1024"):
        matmul_plan(a, b, plan=nk.MatmulPlan(block_k=2048))


def test_stacks_of_cut_matrices_are_refused():
    plan = nk.MatmulPlan(block_items=2, block_m=32)
    with pytest.raises(ValueError, match="leave block_items unpinned"):
        matmul_plan(spec(4, 64, 64), spec(4, 64, 64), plan=plan)


def test_k_is_split_only_when_the_result_is_small():
    with nk.using(lnc=2):
        assert matmul_plan(spec(128, 65536), spec(65536, 128)).split_k > 1
        assert matmul_plan(spec(4096, 4096), spec(4096, 4096)).split_k == 1


@pytest.mark.parametrize(
    ("resident", "a_loads", "b_loads"), [("none", 2, 4), ("a", 1, 4), ("b", 2, 1)]
)
def test_a_resident_panel_is_loaded_once(resident, a_loads, b_loads):
    a, b, out = spec(512, 1024), spec(1024, 1024), spec(512, 1024)
    plan = nk.MatmulPlan(block_m=128, block_n=512, block_k=256, prefetch=1, resident=resident)
    report = nk.profile(nk.matmul, a, b, plan=plan)
    assert report.hbm_bytes == a_loads * a.nbytes + b_loads * b.nbytes + out.nbytes


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("batches", [((6,), ()), ((), (6,)), ((3, 1), (3, 2))])
@pytest.mark.parametrize("size", [64, 640])
def test_a_shared_operand_is_not_loaded_for_each_item(size, batches, transpose_a):
    a, b = spec(*batches[0], size, size), spec(*batches[1], size, size)
    report = nk.profile(nk.matmul, a, b, transpose_a=transpose_a)
    assert report.hbm_bytes == a.nbytes + b.nbytes + spec(6, size, size).nbytes


def test_small_matrices_move_in_stacks():
    assert matmul_plan(spec(64, 32, 32), spec(64, 32, 32)).block_items > 1


def test_fp8_takes_two_tiles_an_instruction_where_the_chip_can():
    def tensor_us(dtype, target):
        a, b = spec(2048, 256, dtype=dtype), spec(2048, 1024, dtype=dtype)
        with nk.using(target=target):
            return nk.profile(nk.matmul, a, b, transpose_a=True).busy_us["tensor"]

    assert tensor_us("float8_e4m3", "trn2") < 0.7 * tensor_us("bfloat16", "trn2")
    assert tensor_us("float8_e4m3", "trn1") > 0.9 * tensor_us("bfloat16", "trn1")
