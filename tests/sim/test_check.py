"""The static checker and its command."""

import textwrap
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import nki_kernels
from nki_kernels.cli.commands.check import command
from nki_kernels.sim.check import check

HEADER = "import math\nimport nki\nimport nki.isa as nisa\nimport nki.language as nl\n"


def kernel(body, parameters="x"):
    return f"@nki.jit\ndef kernel({parameters}):\n" + textwrap.indent(body, "    ") + "\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="kernel.py", header=HEADER):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(header + text)
        return path

    return write


def messages(*paths, **options):
    return [finding.message for finding in check(*paths, **options).findings]


def run(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_our_kernels_are_clean():
    folder = Path(nki_kernels.__file__).parent / "kernels"
    assert messages(*folder.rglob("*.py"), frontend="tracer") == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (kernel("return [i for i in x]"), "list comprehension"),
        (kernel("return {i: 1 for i in x}"), "dict comprehension"),
        (kernel("return sum(i for i in x)"), "generator expression"),
        (kernel("yield x"), "yield"),
        (kernel("return lambda: x"), "lambda"),
        (kernel("for i, y in enumerate(x):\n    pass"), "tuple target"),
        (kernel("for pair in zip(x, x):\n    pass"), "loop over zip"),
        (kernel("def inner():\n    pass"), "inner function"),
        (kernel("pass", "*xs"), "`*xs`"),
        (kernel("pass", "**options"), "`**options`"),
        (kernel("pass", "x, *, y=1"), "keyword-only parameter y"),
        (kernel("pass", "x, sizes=[1, 2]"), "list as a kernel argument"),
        (kernel("pass", "x, sizes: list[int]"), "list as a kernel argument"),
        (kernel("nisa.dma_copy(*x)"), "unpacking with `*`"),
        (kernel("nisa.dma_copy(**x)"), "unpacking with `**`"),
        (kernel("raise ValueError(x)"), "`raise`"),
        (kernel("try:\n    pass\nfinally:\n    pass"), "`try`"),
        (kernel("with x:\n    pass"), "`with`"),
        (kernel("import math"), "import inside a function"),
        (kernel("print(f'{x:3d}')"), "format spec"),
        (kernel("return {1: x}"), "dict key"),
        (kernel("return {x}"), "a set"),
        (kernel("return y"), "y is not defined"),
        ("class Plan:\n    pass\n" + kernel("return Plan()"), "class Plan"),
        ("class Plan:\n    pass\n" + kernel("pass", "plan: Plan"), "class Plan"),
        ("twice = lambda x: 2 * x\n" + kernel("return twice(x)"), "lambda"),
        ("def make(n):\n" + textwrap.indent(kernel("return n"), "    "), "closure over n"),
        (kernel("nisa.dma_cpy(x, x)"), "nki.isa has no dma_cpy: did you mean dma_copy?"),
        (kernel("return nl.arange(4)"), "nki.language has no arange"),
        (kernel("return nki.isa.engine.vectr"), "nki.isa.engine has no vectr"),
        (kernel("return nl.tile_size.p_max"), "did you mean pmax?"),
        (kernel("return nl.divide(x, x)"), "multiply by the reciprocal"),
        (kernel("nisa.dma_copy(x, x, mask=x)"), "nki.isa.dma_copy has no argument mask"),
        (kernel("nisa.dma_copy(x, x, dst=x)"), "dst twice"),
        (kernel("nisa.nc_matmul(x, moving=x)"), "missing the required stationary"),
        (kernel("return nl.ds(1, 2, 3)"), "takes 2 arguments, not 3"),
        ("from nki.isa import memset as fill\n" + kernel("fill(x)"), "required value"),
        ("copy = nisa.tensor_copy\n" + kernel("copy(x)"), "required src"),
        ("from nki.language import mgrid\n", "has no mgrid"),
        ("OPS = (nl.exp, nl.swish)\n" + kernel("return OPS[x]"), "has no swish"),
        ("import neuronxcc.nki.language as old\n" + kernel("old.load(x)"), "removed neuronxcc"),
        ("def kernel(:\n", "not valid Python"),
        ("x = '\0'", "not valid Python"),
    ],
)
def test_errors(write, text, expected):
    (finding,) = check(write(text)).findings
    assert expected in finding.message
    assert finding.severity == "error"


@pytest.mark.parametrize(
    "text",
    [
        kernel("return x is None"),
        kernel("del x"),
        "import numpy as np\n" + kernel("return np.exp(x)"),
    ],
)
def test_what_is_disputed_only_warns(write, text):
    assert [finding.severity for finding in check(write(text)).findings] == ["warning"]


@pytest.mark.parametrize(
    "text",
    [
        kernel("a, b = x.shape\nwhile a > 0:\n    a = min(a, b) if b else len(x)\n    break"),
        kernel("assert x != None, f'got {x}'\nys = []\nys.append(math.ceil(x))"),
        kernel("with nl.no_reorder():\n    nisa.memset(x, value=0, engine=nisa.engine.vector)"),
        kernel("def body(i):\n    nisa.memset(x, 0)\nnl.fori_loop(0, 4, body)"),
        kernel("nl = x\nreturn nl.anything"),
        kernel("y: tuple[Later, ...] = x", "x: Later"),
        "SIZES = [2**i for i in range(4)]\n" + kernel("return SIZES[x]"),
        "import enum\nclass Kind(enum.Enum):\n    A = 1\n" + kernel("return Kind.A"),
        "def host(*xs):\n    raise ValueError([x for x in xs])\n" + kernel("pass"),
        "import numpy as np\ndef reference(xs):\n    return np.stack([x for x in xs])\n",
    ],
)
def test_the_subset_and_host_code_pass(write, text):
    assert messages(write(text)) == []


def test_helpers_and_methods_are_followed_into_other_files(write):
    write("def bad():\n    raise\ndef unused():\n    raise\n", "package/helpers.py")
    write("from .helpers import bad\n", "package/__init__.py")
    write("class Plan(nl.NKIObject):\n    def size(self):\n        yield\n", "package/plan.py")
    text = "from . import bad\nfrom package import plan\n" + kernel("bad()", "x: plan.Plan")
    found = check(write(text, "package/kernel.py")).findings
    assert [(Path(f.path).name, f.line) for f in found] == [("helpers.py", 6), ("plan.py", 7)]


def test_a_function_given_to_jit_is_a_kernel(write):
    text = "def body(x):\n    raise\ndef host():\n    yield\nkernel = nki.jit(body)\n"
    assert ["`raise`" in message for message in messages(write(text))] == [True]


def test_a_named_file_of_plain_functions_is_all_helpers(write, tmp_path):
    assert len(messages(write("def one():\n    raise\ndef two():\n    yield\n"))) == 2
    assert messages(tmp_path) == []


@pytest.mark.parametrize(
    "host",
    [
        "def host():\n    raise ValueError",
        "import os\ndef host():\n    return [x for x in os.listdir()]",
        "import numpy\ndef zeros():\n    return numpy.zeros(3)\ndef host():\n    yield zeros()",
        "def host(x):\n    yield x.astype(nl.bfloat16)",
        "def host(x):\n    yield nki.simulate(x)",
        "from launched import kernel\ndef host(x):\n    yield kernel(x)",
        "import enum\nclass Level(enum.Enum):\n    def parse(self):\n        raise",
    ],
)
def test_host_only_helpers_are_not_judged(write, host):
    write(kernel("nisa.memset(x, 0)"), "launched.py")
    device = "def size():\n    return {1}\ndef fill(x):\n    nisa.memset(x, size())\n"
    indirect = "def twice(x):\n    fill(*x)\n"
    found = messages(write(device + indirect + host))
    assert [message.partition(" is ")[0] for message in found] == ["a set", "unpacking with `*`"]


TRACED = """
from dataclasses import dataclass
import itertools

@dataclass
class Plan:
    blocks: int
    def starts(self, *, step=128):
        yield from (i * step for i in range(self.blocks))

def make(value):
    @nki.jit
    def kernel(x, plan: Plan, **options):
        def fill(tile):
            nisa.memset(tile, value)
        for i, (a, b) in enumerate(itertools.pairwise([s for s in plan.starts()])):
            if x is None:
                raise ValueError(f"{i:3d}")
            fill(*[x[a:b]])
    return kernel
"""


def test_the_tracer_takes_ordinary_python(write):
    assert messages(write(TRACED), frontend="tracer") == []
    assert run("--frontend", "tracer", "--strict", write(TRACED)).exit_code == 0
    assert run(write(TRACED)).exit_code == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (kernel("for i in nl.dynamic_range(x):\n    pass"), "use nl.fori_loop"),
        (kernel("go = nisa.register_alloc(1)\nwhile go:\n    pass"), "use nl.while_loop"),
        (kernel("go = nisa.register_alloc(1)\nif go:\n    pass"), "can't branch"),
        (kernel("return [nisa.dma_cpy(t, t) for t in x]"), "did you mean dma_copy?"),
        (kernel("def inner():\n    nisa.memset(x)"), "missing the required value"),
        (kernel("return lambda: y"), "y is not defined"),
        ("class Tiles:\n    def half(self, x):\n        nl.divide(x, 2)", "reciprocal"),
    ],
)
def test_what_the_tracer_refuses(write, text, expected):
    (message,) = messages(write(text), frontend="tracer")
    assert expected in message


@pytest.mark.parametrize(
    ("call", "severity"),
    [
        ("nisa.scalar_load(x)", "error"),
        ("nl.tiles(x, tile_shape=(8, 8))", "warning"),
        ("nisa.topk(x, x, x, 8, sorted=True)", "warning"),
    ],
)
def test_the_parser_objects_to_what_came_with_the_tracer(write, call, severity):
    file = write(kernel(call))
    (finding,) = check(file).findings
    assert (finding.severity, "NKI 0.7" in finding.message) == (severity, True)
    assert messages(file, frontend="tracer") == []


def test_our_tile_layer_is_held_to_the_tracer_unless_it_is_asked_for(write, tmp_path, monkeypatch):
    ours = write("def fill(xs):\n    return [nisa.memset(x) for x in xs]\n", "ours/tiles.py")
    monkeypatch.setattr("nki_kernels.sim.check._OUR_KERNELS", ours.parent.resolve())
    caller = write("from ours.tiles import fill\n" + kernel("fill(x)"))
    assert messages(caller) == ["nki.isa.memset is missing the required value"]
    assert len(messages(caller, ours)) == 2


def test_an_unknown_frontend_is_refused(write):
    with pytest.raises(ValueError, match="'parser' or 'tracer'"):
        check(write(""), frontend="0.7")


def test_a_repeated_warning_takes_one_line_in_each_file(write):
    body = "a = x is None\nb = x is not a\nnp.exp(a)\nnp.log(b)\ndel a\nraise\nraise"
    files = [write("import numpy as np\n" + kernel(body), name) for name in ("a.py", "b.py")]
    *lines, total = run(*files).stdout.splitlines()
    assert len(lines) == 2 * 5
    assert sum(line.endswith("(and 1 more in this file)") for line in lines) == 2 * 2
    assert total.endswith("4 errors, 10 warnings")
    assert len(run("--all", *files).stdout.splitlines()) == 2 * 7 + 1


def test_a_folder_is_searched_for_files_that_import_nki(write, tmp_path):
    write(kernel("raise"), "inner/kernel.py")
    write("def host():\n    raise\n", "host.py", header="")
    write(kernel("raise"), ".venv/other.py")
    assert [Path(finding.path).name for finding in check(tmp_path).findings] == ["kernel.py"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("import math", "# coding: latin-1 é").encode("latin-1"),
    ],
)
def test_any_encoding_that_python_reads(tmp_path, save):
    (tmp_path / "kernel.py").write_bytes(save(HEADER + kernel("raise")))
    assert [finding.line for finding in check(tmp_path / "kernel.py").findings] == [7]


def test_nothing_is_run(write, tmp_path):
    check(write(f"open({str(tmp_path / 'ran')!r}, 'w')\n" + kernel("pass")))
    assert not (tmp_path / "ran").exists()


def test_the_command_prints_places_and_sets_the_exit_code(write, tmp_path):
    bad = write(kernel("raise"), "[red]bad.py")
    disputed = write(kernel("return x is None"), "disputed.py")
    result = run(bad, disputed)
    assert result.exit_code == 1
    assert f"{bad}:7:5: error: `raise`" in result.output
    assert "2 device functions checked: 1 error, 1 warning" in result.output
    assert run(disputed).exit_code == 0
    assert run("--strict", disputed).exit_code == 1
    assert run(tmp_path / "absent.py").exit_code == 2
