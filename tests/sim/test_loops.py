"""Scalars, run-time indices and run-time loops, with values and in a trace of shapes."""

import pickle

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.chips import TRN2
from nki_kernels.sim.launch import launch
from nki_kernels.sim.looping import every_iteration

pytestmark = pytest.mark.simulator_only

X = np.arange(48, dtype=np.float32).reshape(6, 8)
I = "i = nisa.scalar_load(nl.load(b))"  # noqa: E741
WIDE = "w = nisa.scalar_load(nl.load(hbm(1, 1, dtype=int32), nl.int64))"
SUM_ROWS = f"""
{I}
total = nl.zeros((1, 8), float32)
def body(row):
    nisa.tensor_tensor(total, total, nl.load(a[nl.ds(row, 1)]), nl.add)
nl.fori_loop(1, i, body)
return out(total)
"""
COUNTDOWN = """
left, turns, register = nl.load(b), sb(1, 1), nisa.register_alloc(1)
def turn(register):
    turns[...] = nl.multiply(turns, 2.0)
    left[...] = nl.subtract(left, 1)
    nisa.register_load(register, left)
    return register
{}
return out(turns)
"""


def number(value, dtype=np.int32):
    return np.array([[value]], dtype)


@pytest.fixture
def launched(load):
    def launched(body, *arrays, values=False, lnc=1):
        function = load(body).source.function(simulated=True)
        return launch(function, dict(zip("abc", arrays, strict=False)), TRN2, lnc, values=values)

    return launched


@pytest.mark.parametrize(
    ("expression", "given", "expected"),
    [
        ("i * 4 + 1", number(10), 41),
        ("100 - (-i) // 2 % 7", number(-40), 94),
        ("i * i", number(100_000), 1_410_065_408),
        ("-i - 2**31 // 2 - 2**30", number(1), 2**31 - 1),
        ("(i + 2**33) * 3", number(2**60 + 1, np.int64), 3 * (2**60 + 2**33 + 1)),
    ],
)
def test_scalars_compute_and_wrap_at_their_width(launched, expression, given, expected):
    body = f"{I}; t = shared(1, 1, dtype=b.dtype); nisa.scalar_store(t, {expression}); return t"
    assert launched(body, X, given, values=True)[0].item() == expected


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("nl.load(a[i])", X[3][:, None]),
        ("nl.load(a[nl.ds(i - 1, 4), 2:5])", X[2:6, 2:5]),
        ("nl.load(a[..., nl.load(b)])", X[:, 3:4]),
        ("nl.load(a.select(1, nisa.register_alloc(nl.load(b))))", X[:, 3:4]),
        ("nl.copy(nl.load(a)[:, nl.ds(i * 2, 2)])", X[:, 6:]),
        ("nl.load(a.ap([[8, 2], [1, 8]], scalar_offset=w + 1))", X[2:4]),
    ],
)
def test_run_time_indices(run, view, expected):
    np.testing.assert_array_equal(run(f"{I}; {WIDE}; return out({view})", X, number(3)), expected)


def test_a_gather_reads_its_offsets_by_column_and_writes_by_row(run):
    picks = np.random.default_rng(0).integers(6, size=(128, 2)).astype(np.uint32)
    body = """
        t = sb(128, 2, 8)
        nisa.dma_copy(t, a.ap([[8, 256], [1, 8]], vector_offset=nl.load(b)))
        return out(t)
    """
    np.testing.assert_array_equal(run(body, X, picks), X[picks.T.ravel()].reshape(128, 2, 8))


@pytest.mark.parametrize("end", [0, 1, 4, 6])
def test_a_loop_runs_to_a_bound_from_data(run, end):
    np.testing.assert_array_equal(run(SUM_ROWS, X, number(end))[0], X[1:end].sum(0))


def test_while_loops_old_and_new(run):
    assert run(COUNTDOWN.format("nl.while_loop(register, turn)"), X, number(3)) == 8
    with pytest.warns(nk.KernelWarning, match="use nl.while_loop"):
        assert run(COUNTDOWN.format("while register: turn(register)"), X, number(3)) == 8


OFFSETS = "vector_offset=sb(64, 2, dtype=int32)"
# fmt: off
ERRORS = [
    ("i + w", "needs an int32 scalar"),
    ("i + 2**31", "an integer that fits"),
    ("w // 2", "can only add, subtract and multiply"),
    ("i % 0", "divides by zero"),
    ("(i < 2) + 1", "comparison, which can't be used"),
    ("if i == 0: pass", "can't branch on a scalar"),
    ("range(i)", "no value while the kernel is traced"),
    ("nisa.register_alloc(1) * 2", "a register has no arithmetic"),
    ("nisa.scalar_load(sb(1, 1, dtype=uint32))", "must be int32 or int64"),
    ("nisa.scalar_load(sb(1, 2, dtype=int32))", "holds one element"),
    ("nisa.scalar_store(sb(1, 1, dtype=int32), w)", "needs an int32 scalar"),
    ("nisa.scalar_store(sb(1, 1, dtype=int32), 1)", "with memset"),
    ("sb(8, 8)[:, w]", "int64 into HBM"),
    ("sb(8, 8)[i]", "partition dimension"),
    ("a[i, i]", "one run-time offset only"),
    ("nl.load(a[nl.ds(i, 4)])", "offset 3 leads outside .*out-of-bounds"),
    (f"nisa.dma_copy(sb(128, 8), a.ap([[8, 128], [1, 8]], {OFFSETS}))", "128 partitions"),
    (f"nisa.dma_copy(a.ap([[8, 128], [1, 8]], {OFFSETS}), sb(128, 8))", "only src can have"),
    ("nl.fori_loop(0, w, print)", "or an int32 scalar"),
    ("nl.while_loop(i, print)", "must be a register"),
    ("nl.fori_loop(0, nisa.register_alloc(1), lambda n: nisa.register_move(n, 0))", "from regist"),
    ("with nl.no_reorder(): nl.fori_loop(0, i, print)", "loop-in-no-reorder"),
    ("kept = []; nl.fori_loop(0, 1, lambda n: kept.append(sb(1, 1))); nl.copy(kept[0])", "scope"),
    ("kept = [sb(1, 1)]; nl.fori_loop(0, 2, lambda n: kept.append(nl.copy(kept[-1])))", "scope"),
    ("c, t = iter(range(9)), sb(1, 1); nl.fori_loop(0, i, lambda n: nisa.memset(t, next(c)))",
     "loop-traced-once"),
    ("ring = [sb(1, 1), sb(1, 1)]; nl.fori_loop(0, 2, lambda n: nl.copy(ring.pop()))", "traced-on"),
    ("c = [1, 2]; nl.fori_loop(0, 2, lambda n: nl.load(a[n + c.pop()]))", "loop-traced-once"),
    ("at = [i]; nl.fori_loop(0, 2, lambda n: at.append(at[-1] + 1))", "scalar was made .*scope"),
    ("at = []; nl.fori_loop(0, 2, at.append); nl.load(a[at[0]])", "scalar was made .*scope"),
    ("at = []; nl.fori_loop(0, 2, at.append); nl.fori_loop(0, at[0], id)", "loop-scope"),
    ("kept = []; nl.fori_loop(0, 1, lambda n: kept.append(hbm(1, 1))); nl.load(kept[0])", "scope"),
    ("t = sb(1, 8); nisa.dma_compute(t, [t, a[i]], nl.add)", "indirect-sum"),
    ("nl.fori_loop(0, i - 3, lambda n: nl.add(product(), product()))", "both-in-psum"),
    ("nl.fori_loop(0, 0, lambda _: nl.fori_loop(0, i, lambda n: sb(129, 1)))", "129 exceed"),
    ("nl.while_loop(nisa.register_alloc(0), id)", "must be a register"),
]
WARNINGS = [
    ("for n in nl.dynamic_range(i): nl.load(a[n])", "use nl.fori_loop"),
    ("t = product(); nl.fori_loop(0, i, lambda n: nl.copy(t))", "loop-psum"),
    ("nisa.dma_copy(sb(6, 8)[:, nl.ds(i, 1)], a[:, :1])", "offset-operand"),
    ("nisa.nc_matmul(ps(8, 2), sb(8, 8), sb(8, 8)[:, nl.ds(i, 2)])", "offset-operand"),
]
# fmt: on


@pytest.mark.parametrize(("body", "message"), ERRORS)
def test_errors(run, body, message):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*{message}"):
        run(f"{I}; {WIDE}\n{body}", X, number(3))


@pytest.mark.parametrize(("body", "message"), WARNINGS)
def test_warnings(run, body, message):
    with pytest.warns(nk.KernelWarning, match=rf"case\.py:\d+: .*{message}"):
        run(f"{I}\n{body}", X, number(3))


@pytest.mark.parametrize("values", [False, True])
def test_a_body_that_runs_no_times_leaves_no_mark(launched, capsys, values):
    body = f"""
        {I}
        t, go, result = sb(8, 8), nisa.register_alloc(0), shared(2, 8, 8)
        def body(n):
            nisa.nc_matmul(p := ps(8, 8), t, t, accumulate=False)
            nisa.nc_matmul(p, t, t, accumulate=True)
            t[...] = p
            nl.load(a[(i + 100) // i])
            nisa.register_move(go, 1)
            nisa.sendrecv(t, t, 1 - core, 1 - core, 0)
            nisa.core_barrier(result, (0, 1))
            nl.device_print("t", t)
        nl.fori_loop(0, i, body)
        nl.fori_loop(0, go, body)
        result[core] = t
        return result
    """
    result, trace = launched(body, X, number(0), values=values, lnc=2)
    names = [name for name, _ in listing(trace)[0]]
    assert names == ["dma_copy", "register_load", "memset", "dma_copy"]
    assert (trace.programs[0].iterations, capsys.readouterr().out) == (0, "")
    assert not values or (result == 1).all()


def test_what_only_such_a_body_writes_stays_unwritten(run):
    body = "t = nl.ndarray((1, 1), float32); nl.fori_loop(0, 0, lambda n: nisa.memset(t, 0))"
    with pytest.warns(nk.KernelWarning, match="unwritten-read"):
        run(f"{body}; nl.copy(t)")


def test_a_body_may_have_psum_and_inner_loops_of_its_own(run):
    body = """
        count = nl.zeros((8, 8), float32)
        def outer(n):
            step = nl.copy(product())
            with nl.no_reorder():
                nl.copy(step)
            nl.fori_loop(0, n, lambda _: nisa.tensor_tensor(count, count, step, nl.add))
        nl.fori_loop(0, 4, outer)
        return out(count)
    """
    assert (run(body) == 8 * 6).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if core: nl.fori_loop(0, 2, id)", "only core 1 has this run-time loop"),
        ("nl.fori_loop(0, 2 + core, id)", "2 times on core 0, and 3 on core 1"),
    ],
)
def test_both_cores_run_the_same_loops(run, body, message):
    run("nl.fori_loop(core, core + 2, id)", lnc=2)
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: fori_loop: .*{message}"):
        run(body, lnc=2)


def listing(trace):
    program = trace.programs[0]
    return [(each.name, each.site) for each in program.instructions], program.loop_marks


@pytest.mark.parametrize("body", [SUM_ROWS, COUNTDOWN.format("nl.while_loop(register, turn)")])
def test_a_trace_of_shapes_follows_integer_arrays(launched, body):
    _, trace = launched(body, nk.Spec.of(X), number(4))
    assert listing(trace) == listing(launched(body, X, number(4), values=True)[1])
    assert (trace.followed, trace.assumptions) == (True, [])
    assert trace.programs[0].iterations == len(trace.programs[0].loop_marks) - 1 > 2


def test_a_spec_is_taken_at_its_worst_case_and_the_trace_says_so(launched):
    _, trace = launched(SUM_ROWS, nk.Spec.of(X), nk.Spec((1, 1), "int32"))
    assert listing(trace) == listing(launched(SUM_ROWS, X, number(6), values=True)[1])
    (assumption,) = pickle.loads(pickle.dumps(trace)).assumptions
    assert "case.py:" in assumption
    assert "5 iterations, the most" in assumption
    program = trace.programs[0]
    assert max(tile.last for tile in program.tiles) < len(program.instructions)


def test_nested_loops_of_unknown_length_fill_their_tensor(launched):
    body = f"""
        {I}
        nl.fori_loop(0, i, lambda r: nl.fori_loop(0, i * 2, lambda n: (
            nl.load(a[nl.ds(r, 1)]), nl.load(a[:, nl.ds(n, 1)]))))
    """
    _, trace = launched(body, nk.Spec.of(X), nk.Spec((1, 1), "int32"))
    assert trace.programs[0].iterations == 6 + 6 * 8


def test_the_core_with_less_room_limits_a_loop_of_unknown_length(launched):
    body = f"""
        {I}
        def body(n):
            row = nl.load(a[nl.ds(n + 4 * core, 1)])
            nisa.sendrecv(row, sb(1, 8), 1 - core, 1 - core, 0)
        nl.fori_loop(0, i, body)
    """
    _, trace = launched(body, nk.Spec.of(X), nk.Spec((1, 1), "int32"), lnc=2)
    assert [program.iterations for program in trace.programs] == [2, 2]


@pytest.mark.parametrize(("spoil", "count"), [("", 3), ("if core: t[...] = a[:1, :1]", 6)])
def test_a_count_that_the_cores_agree_on_is_known_if_both_parts_are(launched, spoil, count):
    body = f"""
        t = nl.add(nl.load(b), core)
        {spoil}
        nisa.sendrecv_compute(t, t, 1 - core, 1 - core, nl.maximum)
        nl.fori_loop(0, nisa.scalar_load(t), lambda n: nl.load(a[n]))
    """
    _, trace = launched(body, nk.Spec.of(X), number(2), lnc=2)
    assert [program.iterations for program in trace.programs] == [count, count]


def test_a_loop_of_unknown_length_ends_where_all_is_skipped(launched):
    load = "nisa.dma_copy(sb(1, 8), a[nl.ds(n - 1, 1)], oob_mode=oob_mode.skip)"
    body = f"{I}; nl.fori_loop(0, i, lambda n: {load})"
    _, trace = launched(body, nk.Spec.of(X), nk.Spec((1, 1), "int32"))
    assert trace.programs[0].iterations == 7


def test_a_loop_that_nothing_limits_asks_for_the_array(launched):
    body = COUNTDOWN.format("nl.while_loop(register, turn)")
    with pytest.raises(nk.KernelError, match=r"while_loop: .* real integer array"):
        launched(body, nk.Spec.of(X), nk.Spec((1, 1), "int32"))


@pytest.mark.parametrize(
    ("spoil", "known"),
    [
        ("t[:, 1:] = nl.load(a[:1, :1])", True),
        ("t[:, :1] = nl.load(a[:1, :1])", False),
        ("t[:, :1] = nl.load(a[:1, :1]); t[:, :1] = 2", True),
        ("t[...] = nl.load(a[:1, :2]); nisa.tensor_copy_predicated(t, 2, ZERO)", False),
        ("import numpy; t[:, :1] = nl.shared_constant(numpy.int32([[2]]))", True),
        ("t[:, :1] = nl.matmul(sb(2, 1), sb(2, 1), True)", True),
        ("nisa.activation_reduce(sb(1, 2), nl.copy, sb(1, 2), nl.add, t[:, :1])", True),
        (
            "x, y = nl.load(a[:1, :2]), sb(1, 2)\n"
            "nisa.activation(x, nl.copy, x, reduce_cmd=reduce_cmd.reset_reduce)\n"
            "nisa.activation(y, nl.copy, y, reduce_cmd=reduce_cmd.reduce, reduce_res=t[:, :1])",
            False,
        ),
    ],
)
def test_a_count_is_known_only_if_no_data_went_into_it(launched, spoil, known):
    body = (
        "t, ZERO = nl.full((1, 2), 2, int32), nl.zeros((1, 2), uint8)\n"
        f"{spoil}\nnl.fori_loop(0, nisa.scalar_load(t[:, :1]), lambda n: nl.load(a[n]))"
    )
    assert launched(body, X)[1].programs[0].iterations == (2 if known else 6)


def test_skipped_rows_do_not_count_where_they_are_known(launched):
    body = "nisa.dma_copy(sb(4, 8), a.vector_select(0, nl.load(b)), oob_mode=oob_mode.skip)"
    picks = np.array([[0], [-1], [5], [6]], np.int32)
    for given, rows in ((picks, 2), (nk.Spec.of(picks), 4)):
        _, trace = launched(body, nk.Spec.of(X), given)
        gathered = trace.programs[0].instructions[-1].reads[0]
        assert (gathered.indirect, gathered.elements) == ("vector", rows * 8)
        assert len(trace.assumptions) == (rows == 4)


def test_a_kernel_without_such_loops_follows_nothing(launched):
    with every_iteration():
        _, trace = launched("nl.fori_loop(0, 3, lambda n: nl.load(a[n]))", nk.Spec.of(X), number(1))
    assert (trace.followed, trace.programs[0].loop_marks) == (False, [0, 1, 2, 3])


def test_following_leaves_the_callers_array(launched):
    count = number(2)
    _, trace = launched(f"b[...] = sb(1, 1, dtype=int32); {I}; nl.fori_loop(0, i, id)", X, count)
    assert (trace.programs[0].iterations, count.item()) == (1, 2)


def test_a_profile_prices_scalars_and_transfers_that_are_all_skipped(load):
    kernel = load(f"""
        {I}
        def body(n):
            nisa.scalar_store(sb(1, 1, dtype=int32), n)
            nisa.dma_copy(sb(1, 8), a[nl.ds(n + 6, 1)], oob_mode=oob_mode.skip)
        nl.fori_loop(0, i, body)
    """)
    with nk.using(lnc=1):
        few, many = (nk.profile(kernel, nk.Spec.of(X), number(n)) for n in (1, 5))
    assert few.latency_us < many.latency_us
