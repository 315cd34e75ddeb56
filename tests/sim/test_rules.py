"""Each rule of one core, broken on every generation that has it and allowed on the others."""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import nki_kernels as nk
from nki_kernels.sim.rules import DEFAULTS, FATAL
from tests.sim.helpers import FIRST_LINE, TARGETS

pytestmark = pytest.mark.simulator_only

ALL, TRN1, BEFORE_TRN3, FROM_TRN2 = TARGETS, TARGETS[:1], TARGETS[:2], TARGETS[1:]
BF16, FP8, I32, U32 = "dtype=bfloat16", "dtype=float8_e4m3", "dtype=int32", "dtype=uint32"
MM, ONES = "nisa.nc_matmul", "sb(8, 8), sb(8, 8)"
SUM = "nisa.activation(t, nl.tanh, t, reduce_op=nl.add, reduce_cmd=reduce_cmd."
BATCHED = f"hbm(8, 8).ap([[8, 256], [1, 8]], vector_offset=sb(128, 2, {I32}))"
GATHER = f"hbm(8, 8).vector_select(0, sb(8, 1, {I32}))"

# fmt: off
ERRORS = [
    # Memory
    (ALL, "sb(129, 8)", "129 exceed 128"),
    (ALL, "nl.ndarray((8,), float32)", "a partition and a free dimension"),
    (ALL, "nl.ndarray((8, 8 / 2), float32)", "compile-time integers"),
    (ALL, "nl.ndarray((8, 8), float32, 'dram')", "must be one of nl.MemoryRegion"),
    (ALL, "nl.ndarray((8, 8), 'float64')", "dtype must be"),
    (TRN1, "nl.ndarray((8, 180_225), uint8)", "SBUF on trn1 has 180224"),
    (BEFORE_TRN3, "nl.ndarray((8, 212_985), uint8)", "needs 212985 bytes"),
    (ALL, "nl.ndarray((8, 245_753), uint8)", "needs 245753 bytes"),
    (ALL, "sb(8, 8, at=(0, 245_750))", "SBUF on trn. has"),
    (ALL, "ps(8, 4097)", "PSUM on trn. has 16384"),
    (ALL, "return sb(8, 8)", "must be allocated in shared_hbm"),
    (BEFORE_TRN3, "sb(8, 8, dtype=nl.float8_e4m3fn)", "float8_e4m3fn needs trn3"),
    # Views
    (ALL, "sb(8, 8)[:, 4:9]", "indexing: 4:9:1 is empty or outside dimension 1"),
    (ALL, "sb(8, 8)[:, 0:4]; sb(8, 8)[:, 0:4.0]", "compile-time integer"),
    (ALL, "sb(8, 8)[8]", "index 8 is outside"),
    (ALL, "sb(8, 8).slice(1, -2, 8)", "negative"),
    (ALL, "sb(1, 8).broadcast(0, 8)", "partition dimension"),
    (ALL, "sb(8, 8).permute((1, 0))", "partition dimension"),
    (ALL, "sb(8, 8).reshape((4, 16))", "partition dimension"),
    (ALL, "sb(8, 4, 4)[:, :, :2].reshape((8, 8))", "can't be viewed"),
    (ALL, "sb(8, 3, dtype=uint8).view(float32)", "no whole, contiguous number"),
    (ALL, "sb(8, 8).ap([[0, 8], [1, 8]])", "first stride"),
    (ALL, "nl.copy(sb(8, 8).ap([[8, 8], [1, 9]]))", "leaves its tile"),
    (ALL, "nl.load(hbm(8, 8).ap([[8, 8], [1, 8]], 1))", "leaves the 256 bytes"),
    (ALL, "nl.copy(sb(8, 8)[::2])", "consecutive partitions"),
    (ALL, "sb(1, 65_536, dtype=uint8)", "must fit 16 bits"),
    (ALL, "nl.copy(sb(1, 40_000, dtype=uint8)[:, ::32_768])", "must fit 16 bits"),
    (ALL, f"nisa.dma_copy(sb(128, 2, 8, dtype=bfloat16), {BATCHED})", "can't convert"),
    (TRN1, f"nisa.dma_copy(sb(128, 2, 8), {BATCHED})", "trn1 takes one column"),
    (ALL, f"sb(8, 8).vector_select(0, sb(8, 1, {I32}))", "in HBM"),
    (ALL, "hbm(8, 8).select(0, sb(1, 1))", "int32 or uint32 in SBUF"),
    (ALL, f"hbm(8, 8).select(0, sb(2, 1, {I32}))", "one element"),
    (ALL, f"{GATHER}[:4]", "can't be sliced"),
    (ALL, f"nl.load(hbm(1, 8).vector_select(0, sb(8, 1, {I32})))", "offset 1 leads outside"),
    # The tensor engine
    (ALL, f"{MM}(sb(8, 8), {ONES})", "dst must be a tensor in psum"),
    (ALL, f"{MM}(ps(8, 8), product(), sb(8, 8))", "stationary must be a tensor in sbuf"),
    (ALL, f"{MM}(ps(8, 8), sb(8, 8), sb(4, 8))", "differ in their partitions"),
    (ALL, f"{MM}(ps(128, 8), sb(8, 129), sb(8, 8))", "more than 128 columns"),
    (ALL, f"{MM}(ps(8, 4), {ONES})", "must hold the product"),
    (BEFORE_TRN3, "product(8, 513)", "within one PSUM bank"),
    (BEFORE_TRN3, f"{MM}(ps(8, 1024)[:, 508:516], {ONES})", "within one PSUM bank"),
    (BEFORE_TRN3, f"{MM}(ps(8, 8, {BF16}), {ONES})", "must be float32"),
    (ALL, f"{MM}(ps(8, 8), {ONES}, accumulate=True)", "no matmul has started"),
    (BEFORE_TRN3, f"t = ps(8, 8); t[...] = sb(8, 8); {MM}(t, {ONES}, accumulate=True)",
     "holds values from tensor_copy"),
    (ALL, f"{MM}(ps(8, 8), sb(8, 8, dtype=int8), sb(8, 8, dtype=int8))", "no integer matmul"),
    (ALL, f"{MM}(ps(8, 8), sb(8, 8), sb(8, 8, {BF16}))", "don't multiply"),
    (TRN1, f"{MM}(ps(8, 8), sb(8, 2, 8, {FP8}), sb(8, 2, 8, {FP8}), perf_mode=DOUBLE_ROW)",
     "double_row needs trn2"),
    (ALL, f"{MM}(ps(8, 8), sb(8, 2, 8), sb(8, 2, 8), perf_mode=DOUBLE_ROW)", "double_row"),
    (ALL, f"{MM}(ps(8, 8), {ONES}, perf_mode='fast')", "must be one of nisa.matmul_perf_mode"),
    (TRN1, f"{MM}(ps(8, 8), {ONES}, tile_position=(0, 0), tile_size=(32, 128))", "needs trn2"),
    (ALL, f"{MM}(ps(8, 8), {ONES}, tile_position=(32, 0), tile_size=(64, 128))", "doesn't fit"),
    (TRN1, f"nisa.nc_transpose(ps(8, 8, {BF16}), sb(8, 8, {BF16}))", "must be float32"),
    (FROM_TRN2, f"nisa.nc_transpose(ps(8, 8), sb(8, 8, {BF16}))", "must be bfloat16"),
    (ALL, f"nisa.nc_transpose(ps(8, 8, {FP8}), sb(8, 8, {FP8}))", "16-bit elements|be float32"),
    (ALL, "nisa.nc_transpose(sb(33, 8), sb(8, 33))", "up to 32 x 32"),
    (ALL, f"nl.matmul({ONES})", "transpose_x=True"),
    # Operands of the other engines
    (ALL, "nl.copy(sb(128, 8)[16:32])", "src starts at partition 16"),
    (ALL, "nl.copy(sb(128, 8)[32:96])", "partition 32 with 64 rows"),
    (ALL, "sb(8, 8, at=(8, 0))", "dst starts at partition 8"),
    (ALL, "nisa.tensor_tensor(sb(8, 8), sb(8, 8), sb(1, 8), nl.add)", "data2 .* broadcasts"),
    (ALL, "nl.add(sb(8, 8), sb(1, 8))", "nl.add: .* nothing broadcasts"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.add, sb(1, 1))", r"operand0 .* shape \(8, 1\)"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.add, sb(8, 1, {BF16}))", "operand0 .* be float32"),
    (ALL, f"nisa.activation(sb(8, 8), nl.exp, sb(8, 8), scale=sb(8, 1, {BF16}))", "be float32"),
    (ALL, "nl.add(product(), product())", "both be in PSUM"),
    (ALL, "nisa.scalar_tensor_tensor(sb(8, 8), product(), nl.add, 1.0, nl.add, product())",
     "data and operand1 can't both be in PSUM"),
    (ALL, "nisa.iota(ps(8, 8), [[1, 8]])", "dst must be a tensor in sbuf"),
    (ALL, "nisa.iota(sb(8, 8), [[1, 8]], 2**31)", "must fit int32"),
    (ALL, "nisa.iota(sb(8, 8), [[1, 7]])", "fill a partition"),
    (ALL, "nisa.affine_select(sb(8, 8), [[1, 8]], 1, product(), 0.0)", "gpsimd .* on_true_tile"),
    (ALL, "nisa.tensor_copy(sb(8, 8), product(), engine.gpsimd)", "can't reach src"),
    (ALL, "nisa.tensor_copy(sb(8, 8), hbm(8, 8))", "src must be a tensor in sbuf or psum"),
    (ALL, f"nisa.tensor_copy({ONES}, engine=9)", "engine must be"),
    (ALL, f"nisa.tensor_tensor(sb(8, 8), {ONES}, nl.divide)", "no divide"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.mod, 2.0)", "no mod"),
    (ALL, f"nl.divide({ONES})", "no divide"),
    (ALL, f"nl.bitwise_and({ONES})", "must be bool or int16"),
    (ALL, f"t = sb(8, 8, {I32}); nisa.tensor_scalar(t, t, nl.left_shift, sb(8, 1))", "or int16"),
    (ALL, "nl.power(product(), sb(8, 8))", "gpsimd engine can't reach data1"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.maximum, 0.0, engine=engine.scalar)", "only multiply"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.abs, 1.0)", "is unary"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.add, 1.0, op1=nl.add)", "needs operand1"),
    (ALL, f"nisa.tensor_scalar({ONES}, nl.add, 1.0, operand1=1.0)", "None without op1"),
    (ALL, f"nisa.memset(sb(8, 8, {I32}), 2.5)", "must be an integer"),
    (ALL, "nl.sum(sb(8, 8), 0)", "last free dimensions"),
    (ALL, "nl.sum(sb(8, 8), 3)", "last free dimensions"),
    (ALL, "nl.sum(sb(8, 4, 4), 1)", "last free dimensions"),
    (ALL, "nisa.activation(sb(8, 8), nl.exp, sb(8, 8), reduce_op=nl.maximum)", "reduce_op"),
    (ALL, "nisa.activation(sb(8, 8), nl.exp, sb(8, 8), reduce_cmd=9)", "nisa.reduce_cmd"),
    (ALL, f"nisa.tensor_copy_predicated({ONES}, sb(8, 8))", "predicate .* must be uint16"),
    (ALL, f"nisa.select_reduce(sb(8, 8), {ONES}, 0.0)", "predicate .* must be int16"),
    (ALL, "nisa.nc_stream_shuffle(sb(64, 8), sb(128, 8)[32:64], [0] * 32)", "64 active"),
    (ALL, "nisa.bn_stats(sb(8, 6), sb(8, 513))", "more than 512"),
    (ALL, "nisa.max8(sb(8, 8), sb(8, 7))", "8 to 16384"),
    (ALL, f"nisa.nc_n_gather(sb(8, 1), sb(8, 1), sb(8, 1, {U32}))", "outside a row"),
    (ALL, "nisa.tensor_copy(sb(8, 8), nl.ndarray((8, 8), nl.int64))", "only DMA and scalars"),
    (ALL, "nisa.activation(sb(8, 8), nl.log1p, sb(8, 8))", "op can't be nl.log1p"),
    (BEFORE_TRN3, "nl.log1p(sb(8, 8))", "an activation on GpSimd needs trn3"),
    (ALL, "nl.profiler_region_open('a')", "never closed"),
    (ALL, "nl.profiler_region_close()", "no profiler region is open"),
    # What earlier chips lack
    (TRN1, f"nisa.range_select({ONES}, nl.less, nl.less, sb(8, 1), sb(8, 1))", "needs trn2"),
    (TRN1, f"nisa.tensor_copy({ONES}, engine.scalar)", "scalar engine needs trn2"),
    (TRN1, "nisa.activation(sb(8, 8), nl.exp, sb(8, 8), bias=1.0)", "not a tile, needs trn2"),
    (TRN1, "nisa.activation(sb(8, 8), nl.reciprocal, sb(8, 8), sb(8, 1))", "needs trn2"),
    (BEFORE_TRN3, f"nisa.exponential({ONES})", "exponential: it needs trn3"),
    (BEFORE_TRN3, "nisa.activate2(sb(8, 8), nl.exp, sb(8, 8), 1, 1, nl.multiply, nl.add)", "trn3"),
    (BEFORE_TRN3, f"nisa.tensor_scalar({ONES}, nl.square, None)", "op0=nl.square needs trn3"),
    # DMA
    (ALL, "nisa.dma_copy(hbm(8, 8), product())", "src must be .*, not float32.* in psum"),
    (ALL, "nisa.dma_copy(ps(8, 8), hbm(8, 8))", "dst must be .*, not float32.* in psum"),
    (ALL, "nisa.dma_copy(sb(8, 8), hbm(8, 4))", "number of elements"),
    (TRN1, f"nisa.dma_copy({ONES}, dge_mode=dge_mode.hwdge)", "hwdge needs trn2"),
    (ALL, f"nisa.dma_copy(sb(8, 8, {BF16}), hbm(8, 8), dge_mode=dge_mode.hwdge)", "hwdge"),
    (ALL, f"nisa.dma_copy({ONES}, engine=engine.sync)", "needs dge_mode.hwdge"),
    (ALL, f"nisa.dma_copy(sb(8, 8), {GATHER}, dge_mode=dge_mode.none)", "unknown, swdge"),
    (ALL, f"nisa.dma_copy({ONES}, oob_mode=oob_mode.skip)", "needs an operand with a run-time"),
    (BEFORE_TRN3, f"nisa.dma_copy({ONES}, priority=1)", "priority needs trn3"),
    (ALL, f"nisa.dma_transpose(sb(8, 8), hbm(8, 8, {BF16}))", "keeps a dtype"),
    (ALL, f"nisa.dma_transpose(sb(8, 32, {FP8}), hbm(32, 8, {FP8}))", "2 or 4 bytes"),
    (ALL, "nisa.dma_transpose(sb(8, 8), hbm(8, 1, 8))", "must have the shape"),
    (ALL, "nisa.dma_transpose(hbm(8, 8), sb(8, 8))", "dst must be a tensor in sbuf"),
    (ALL, f"nisa.dma_transpose({ONES}, dge_mode=dge_mode.hwdge)", "hwdge"),
    (ALL, f"nisa.dma_transpose(sb(8, 8), {GATHER})", "indirect"),
    (ALL, f"nisa.dma_compute(sb(8, 8), [{ONES}], nl.add, [1.0, 2.0])", "scales 1.0"),
    (ALL, f"nisa.dma_compute(sb(8, 8), [{GATHER}, sb(8, 8)], nl.add)", "as one of srcs"),
]

WARNINGS = [
    (ALL, f"t = ps(8, 1024); [{MM}(t[:, i:i + 8], {ONES}) for i in (0, 0, 512)]", "another accum"),
    (ALL, f"t = ps(8, 16); [{MM}(t[:, i:i + 8], {ONES}, accumulate=False) for i in (0, 8)]",
     "may clear the rest of the bank"),
    (ALL, f"t = nl.full((8, 8), 2.0**127, bfloat16); {MM}(ps(8, 8), t, t)", "overflows on a const"),
    (ALL, "nisa.activation(sb(8, 8), nl.copy, sb(8, 8), sb(8, 1))", "lose a bias"),
    (ALL, f"t = sb(8, 8, {I32}); nisa.tensor_tensor(t, t, t, nl.maximum)", "lack nl.maximum"),
    (ALL, f"t = sb(8, 8); {SUM}reset_reduce); sb(8, 8); {SUM}reduce)", "carried across"),
    (ALL, "hbm(8, 8)[2:2]", "leaves nothing"),
    (ALL, "for tile in [product() for _ in range(9)]: nl.copy(tile)", "it has 8 banks"),
    (BEFORE_TRN3, f"t = nl.zeros((8, 8), float32, nl.psum); {MM}(t, {ONES}, accumulate=True)",
     "holds values from memset"),
    (ALL, f"t = nl.zeros((8, 8), float32, nl.psum); {MM}(t, {ONES})", "holds values from memset"),
    (ALL, f"{MM}(product(), {ONES}, accumulate=False)", "another accumulation group"),
    (ALL, f"t = ps(8, 16); [{MM}(t[:, i:i + 8], {ONES}) for i in (0, 8, 0, 8)]", "another accum"),
    (ALL, f"t = product(); nl.copy(t); {MM}(t, {ONES}, accumulate=True)", "group was open"),
    (ALL, f"nisa.memset(ps(8, 8, {BF16})[:, 1:], 0)", "byte 2 of PSUM"),
    (ALL, "nl.add(sb(32, 8), sb(64, 8)[32:])", "start at different partitions"),
    (ALL, "nisa.dma_transpose(sb(8, 9), hbm(9, 8))", "multiples of 32 bytes"),
    (ALL, "nisa.dma_transpose(sb(8, 16)[:, 4:12], hbm(8, 8))", "multiples of 32 bytes"),
    (ALL, "nisa.dma_transpose(sb(4, 8), hbm(8, 8)[:, ::2])", "src .* should be contiguous"),
    (ALL, f"nisa.dma_copy({ONES}, dge_mode=3)", "write nisa.dge_mode.none, not 3"),
    (ALL, f"{MM}(ps(8, 8), {ONES}, perf_mode='none')", "write nisa.matmul_perf_mode.none"),
    (ALL, f"nisa.tensor_copy({ONES}, engine=5)", "write nisa.engine.vector"),
    (ALL, "nl.copy(nl.zeros((8, 8), float32, 'sbuf'))", "write nl.MemoryRegion.sbuf"),
    (ALL, "nisa.dma_copy(sb(4, 8), sb(8, 8)[::2])", "consecutive partitions"),
    (ALL, "nl.log(nl.zeros((8, 8), float32))", "nl.log: log holds from .* data has 0.0"),
    (ALL, "nl.log(nl.full((8, 8), 2.0**65, float32))", "log holds from"),
    (ALL, "nisa.activation(sb(8, 8), nl.sin, sb(8, 8), scale=4.0)", "sin holds from"),
    (ALL, "nl.add(nl.full((8, 8), 2**25, int32), 1)", "only GpSimd is exact"),
    (ALL, "nl.subtract(nl.full((8, 8), 2**25 + 1, int32), 2**25)", "only GpSimd is exact"),
    (ALL, "nl.copy(nl.full((8, 8), 2**25 + 1, int32), uint32)", "only GpSimd is exact"),
    (ALL, "nl.exp(sb(8, 2, 2, 2, 2))", "more than 4 dimensions"),
    (ALL, "t = sb(8, 2, 2, 2); nisa.scalar_tensor_tensor(t, t, nl.add, 1.0, nl.add, t)", "than 3"),
    (ALL, "nisa.nc_transpose(ps(8, 2, 4), sb(8, 8))", "dst .* more than 2 dimensions"),
    (ALL, f"nisa.nc_find_index8(sb(8, 8, {U32}), sb(8, 8), sb(8, 2, 2, 2))", "vals .* than 3"),
    (ALL, f"nisa.memset(sb(8, 8, {I32}), 2.0)", "must be an integer"),
    (ALL, f"nisa.tensor_copy_predicated(sb(8, 8), 0, sb(8, 8, {U32}))", "must be a float"),
    (ALL, f"nisa.tensor_copy_predicated({ONES}, sb(8, 8, {U32}), True)", "needs a number as src"),
    (ALL, "nl.copy(nl.ndarray((8, 8), float32))", "src .* reads unwritten memory"),
    (ALL, "t = nl.ndarray((8, 8), float32); t[:, ::2] = 0; nl.copy(t)", "reads unwritten memory"),
    (ALL, "nl.load(shared(8, 8))", "src .* reads unwritten memory"),
    (ALL, "t = shared(8, 8); t[:5] = sb(5, 8); return t", "24 elements .* are never written"),
    (ALL, "return hbm(8, 8)", "must be allocated in shared_hbm"),
    (BEFORE_TRN3, "[nl.add(t, 1) for t in [sb(8, 2700) for _ in range(20)]]", "would spill"),
    (ALL, "[nl.add(t, 1) for t in [sb(8, 2700) for _ in range(23)]]", "would spill"),
    (ALL, "nisa.activation(sb(8, 8), nl.exp, sb(8, 8), None, 1.0, nl.add, sb(8, 1))", "leftovers"),
]

ALLOWED = [
    f"t = sb(8, 8); {SUM}reset_reduce); {SUM}reduce)",
    f"with nl.no_reorder(): t = sb(8, 8); {SUM}reset_reduce); sb(8, 8); {SUM}reduce)",
    f"t = ps(8, 1024); [{MM}(t[:, i:i + 8], {ONES}, accumulate=False) for i in (0, 512)]",
    f"t = nl.multiply(nl.load(hbm(8, 8)), 2.0**127); {MM}(ps(8, 8), t, t)",
    f"t = sb(8, 8, {I32}); nisa.tensor_tensor(t, t, t, nl.maximum, engine.vector)",
    "nl.profiler_region_open('a'); nl.profiler_region_close()",
    "nl.copy(sb(8, 8)[:, 4:].ap([[8, 8], [1, 4]], 0))",
    "nl.ndarray((128, 180_224), uint8); ps(128, 4096)",
    "for tile in [product() for _ in range(8)]: nl.copy(tile)",
    "for _ in range(30): nl.copy(product(128, 512)); sb(128, 8000)",
    "t = sb(128, 8); [nl.copy(t[p:p + n]) for p, n in ((64, 64), (32, 32), (96, 32))]",
    "nisa.dma_copy(sb(128, 8)[5:105], sb(128, 8)[17:117])",
    "nl.load(hbm(1, 8).broadcast(0, 128))",
    "nl.exp(sb(8, 2, 2, 2)); nl.copy(sb(8, 2, 2, 2, 2)); nl.copy(nl.full((8, 8), 2**30, int32))",
    f"t = ps(8, 16); [{MM}(t[:, i:i + 8], {ONES}) for i in (0, 8)]; nl.copy(t)",
    f"{MM}(ps(8, 8), sb(8, 8, {BF16}), sb(8, 8, {FP8}))",
    f"nisa.scalar_tensor_tensor({ONES}, nl.add, sb(8, 1, {BF16}), nl.add, product())",
    "nl.copy(sb(8, 8, at=(0, 64))); nl.copy(sb(8, 16, at=(0, 32)))",
]
# fmt: on


def cases(table):
    return pytest.mark.parametrize(("targets", "body", "message"), table, ids=[c[1] for c in table])


@cases(ERRORS)
def test_errors(run, targets, body, message):
    for target in TARGETS:
        if target in targets:
            with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*(?:{message})"):
                run(body, target=target)
        else:
            run(body, target=target)


@cases(ERRORS)
def test_a_kernel_runs_on_past_an_error_that_is_made_a_warning(run, targets, body, message):
    with pytest.raises(nk.KernelError) as caught:
        run(body, target=targets[-1])
    if caught.value.rule not in FATAL:
        with nk.rules(warn=DEFAULTS), pytest.warns(nk.KernelWarning) as warned:
            run(body, target=targets[-1])
        assert caught.value.rule in [each.message.rule for each in warned]


@cases(WARNINGS)
def test_warnings(run, targets, body, message):
    for target in TARGETS:
        if target in targets:
            with pytest.warns(nk.KernelWarning, match=rf"case\.py:\d+: .*{message}"):
                run(body, target=target)
        else:
            run(body, target=target)


@pytest.mark.parametrize("body", ALLOWED)
def test_the_edge_of_a_rule_is_allowed(run, body):
    for target in TARGETS:
        run(body, target=target)


def test_a_message_names_the_file_line_instruction_and_operand(run, tmp_path):
    with pytest.raises(nk.KernelError) as caught:
        run("tile = product()\nnisa.dma_copy(hbm(8, 8), tile)")
    assert str(caught.value).startswith(f"{tmp_path}/case.py:{FIRST_LINE + 1}: dma_copy: src ")
    assert any(entry.name == "kernel" for entry in caught.traceback)


def test_a_line_warns_once_however_often_it_runs(run):
    with pytest.warns(nk.KernelWarning) as caught:
        run("for _ in range(5): nl.copy(nl.ndarray((8, 8), float32))")
    assert len(caught) == 1


def test_a_live_tile_overwritten_through_another(run):
    body = "first = sb(8, 8, at=(0, 0))\nsb(8, 8, at=(0, 28))\nnl.copy(first[:, {}])"
    run(body.format(":7"))
    with pytest.raises(nk.KernelError, match=r"src .* was overwritten while live, through the"):
        run(body.format(":"))


@pytest.mark.parametrize(("dtype", "target"), [("float32", "trn2"), ("bfloat16", "trn3")])
@pytest.mark.parametrize("address", ["None", "(0, 2048)"])
def test_a_matmul_overwrites_what_its_tile_has_not_written(run, address, dtype, target):
    body = f"""
        old, new = (nl.ndarray((64, 8), nl.{dtype}, nl.psum, address={address}) for _ in range(2))
        {MM}(old, sb(5, 64), sb(5, 8))
        {MM}(new[:32, :4], sb(2, 32), sb(2, 4))
        {MM}(new, sb(1, 64), sb(1, 8))
        return out(new)
    """
    expected = np.ones((64, 8))
    expected[:32, :4] = 3
    np.testing.assert_array_equal(run(body, target=target), expected)


def test_too_many_matmuls_into_one_tile(load):
    kernel = load("t, x = ps(8, 8), sb(8, 8)\nfor _ in range(a): nisa.nc_matmul(t, x, x)")
    with nk.using(lnc=1), pytest.warns(nk.KernelWarning, match="more than 8000 matmuls"):
        nk.profile(kernel, 8001)


def test_rows_that_span_4_gib(load):
    kernel = load("nl.load(a[:, :8])")
    nk.profile(kernel, nk.Spec((128, 2**23), "float32"))
    with pytest.warns(nk.KernelWarning, match="more than 4 GiB"):
        nk.profile(kernel, nk.Spec((128, 2**24), "float32"))


def test_lowering_dma_transposes_takes_a_bank(run, monkeypatch):
    monkeypatch.setenv("NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE", "true")
    assert [run("return nl.tile_size.psum_num_banks", target=t) for t in TARGETS] == [8, 7, 7]
    with pytest.warns(nk.KernelWarning, match="it has 7 banks"):
        run("for tile in [product() for _ in range(8)]: nl.copy(tile)")


def test_an_argument_in_ocp_fp8_needs_trn3(run):
    x = np.ones((8, 8), float8_e4m3fn)
    assert run("return out(nl.load(a))", x, target="trn3").dtype == x.dtype
    with pytest.raises(nk.KernelError, match="a is float8_e4m3fn, which needs trn3"):
        run("nl.load(a, float32)", x)


def test_a_list_is_no_argument(run):
    with pytest.raises(TypeError, match=re.escape("a is a list")):
        run("pass", [1, 2])
