"""What the checker objects to: Python that a frontend refuses, and names that NKI lacks."""

import ast
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .published import Signature, namespaces, suggestion


class Objection(NamedTuple):
    node: ast.AST
    message: str
    severity: Literal["error", "warning"] = "error"
    kind: str = ""
    """What objections of one kind share, where their messages differ."""


_LOOP = "build a list with a for loop and append"
_HOST = "do this on the host"
_REJECTED: dict[type, tuple[str, str]] = {
    ast.ListComp: ("a list comprehension", _LOOP),
    ast.SetComp: ("a set comprehension", _LOOP),
    ast.DictComp: ("a dict comprehension", "fill the dict in a for loop"),
    ast.GeneratorExp: ("a generator expression", _LOOP),
    ast.Yield: ("a generator (`yield`)", _LOOP),
    ast.YieldFrom: ("a generator (`yield from`)", _LOOP),
    ast.Lambda: ("a lambda", "define a function at module level"),
    ast.FunctionDef: ("an inner function", "move it to module level and pass what it uses"),
    ast.ClassDef: ("an inner class", "move it to module level"),
    ast.AsyncFunctionDef: ("`async def`", "use a plain function"),
    ast.Await: ("`await`", _HOST),
    ast.Starred: ("unpacking with `*`", "write the items out"),
    ast.Raise: ("`raise`", "use assert"),
    ast.Try: ("`try`", "test the condition with if"),
    ast.TryStar: ("`try`", "test the condition with if"),
    ast.With: ("`with`", "only `with nl.no_reorder():` is parsed"),
    ast.Import: ("an import inside a function", "import at module level"),
    ast.ImportFrom: ("an import inside a function", "import at module level"),
    ast.Global: ("`global`", "pass the value as an argument"),
    ast.Nonlocal: ("`nonlocal`", "pass the value as an argument"),
    ast.Match: ("`match`", "use if and elif"),
    ast.Set: ("a set", "use a tuple"),
}
_UNDOCUMENTED: dict[type, tuple[str, str]] = {
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
    ast.Delete: ("`del`", "leave it out, or use pop"),
}
_LAZY_BUILTINS = frozenset({"enumerate", "zip", "map", "filter", "iter", "next"})
HOST_LIBRARIES = (sys.stdlib_module_names | {"numpy", "torch", "jax", "scipy"}) - {"math"}
_NO_INSTRUCTION = {
    "nki.language.divide": "multiply by the reciprocal",
    "nki.language.mod": "compute the remainder at compile time",
    "nki.language.fmod": "compute the remainder at compile time",
}
_SCALARS = ("nki.isa.NkiScalar", "nki.isa.scalar_load", "nki.isa.scalar_store")
_NEW_FUNCTIONS = {
    *("alloc_blocks", "alloc_tiles", "blocks", "tiles", "log1p", "sendrecv_compute"),
    *("profiler_region_open", "profiler_region_close"),
}
_NEW_ARGUMENTS = {
    "activate2": ("engine",),
    "activation": ("engine",),
    "empty_like": ("transpose_axes", "address"),
    "scalar_tensor_tensor": ("reduce_cmd", "reduce_op", "reduce_res"),
    "tensor_scalar_reduce": ("reduce_res_negate",),
    "topk": ("sorted",),
}
"""What the release notes of NKI 0.7 add."""


def outside(node: ast.AST, what: str, remedy: str) -> Objection:
    return Objection(node, f"{what} is outside NKI's Python subset: {remedy}")


def judge_syntax(node: ast.AST) -> Iterator[Objection]:
    """The parser's objections to one node of a device function, apart from the names in it."""
    if type(node) in _REJECTED:
        yield outside(node, *_REJECTED[type(node)])
    elif type(node) in _UNDOCUMENTED:
        what, remedy = _UNDOCUMENTED[type(node)]
        yield Objection(node, f"{what} is not documented to compile: {remedy}", "warning")
    match node:
        case ast.For(target=ast.Tuple() | ast.List()):
            yield outside(node.target, "a tuple target in `for`", "loop over range and index")
        case ast.For(iter=ast.Call(func=ast.Name(id=name))) if name in _LAZY_BUILTINS:
            yield outside(node.iter, f"a loop over {name}", "loop over range and index")
        case ast.FormattedValue(format_spec=ast.JoinedStr()):
            yield outside(node, "a format spec in an f-string", "drop what follows the colon")
        case ast.keyword(arg=None):
            yield outside(node, "unpacking with `**`", "write the arguments out")
        case ast.Dict(keys=keys) if None in keys:
            yield outside(node, "unpacking with `**`", "write the items out")
        case ast.Dict(keys=keys) if any(_is_other_than_text(key) for key in keys):
            yield outside(node, "a dict key that is not a string", "use strings, or a list")
        case ast.Compare(ops=ops) if any(isinstance(op, ast.Is | ast.IsNot) for op in ops):
            message = "`is` is unsupported by AWS's docs, though its kernels use it: use == or !="
            yield Objection(node, message, "warning")
        case ast.arguments():
            yield from _judge_parameters(node)


def _is_other_than_text(key: ast.expr | None) -> bool:
    if isinstance(key, ast.Constant):
        return not isinstance(key.value, str)
    return isinstance(key, ast.Tuple)


def _judge_parameters(node: ast.arguments) -> Iterator[Objection]:
    if node.vararg:
        yield outside(node.vararg, f"`*{node.vararg.arg}`", "take a tuple")
    if node.kwarg:
        yield outside(node.kwarg, f"`**{node.kwarg.arg}`", "name each parameter")
    if node.kwonlyargs:
        first = node.kwonlyargs[0]
        yield outside(first, f"the keyword-only parameter {first.arg}", "drop the `*`")


def judge_kernel_parameters(node: ast.arguments) -> Iterator[Objection]:
    """A kernel's entry point takes no lists, though its helpers may."""
    lists: list[ast.AST] = [value for value in node.defaults if isinstance(value, ast.List)]
    for parameter in node.args:
        match parameter.annotation:
            case ast.Name(id="list" | "List") | ast.Subscript(value=ast.Name(id="list" | "List")):
                lists.append(parameter)
    for found in lists:
        yield outside(found, "a list as a kernel argument", "pass a tuple")


def judge_parsed_name(node: ast.AST, name: str, call: ast.Call | None) -> Iterator[Objection]:
    """The parser can't call into other libraries, and is older than some of NKI."""
    library, function = name.partition(".")[0], name.rpartition(".")[2]
    if name in _SCALARS:
        yield Objection(node, f"{name} needs NKI 0.7's tracer: use a register")
    elif call and library in HOST_LIBRARIES:
        message = f"NKI may not be able to call {name}: {_HOST}"
        yield Objection(node, message, "warning", "host call")
    elif library == "nki":
        given = (keyword.arg for keyword in call.keywords) if call else ()
        new = [f"{name}'s {each}" for each in given if each in _NEW_ARGUMENTS.get(function, ())]
        for what in [name] if function in _NEW_FUNCTIONS else new:
            yield Objection(node, f"{what} needs NKI 0.7, whose default is the tracer", "warning")


def judge_traced_name(node: ast.AST, name: str) -> Iterator[Objection]:
    if name == "nki.language.dynamic_range":
        yield Objection(node, "the tracer has no nl.dynamic_range: use nl.fori_loop")


def judge_traced_condition(node: ast.AST, registers: set[str]) -> Iterator[Objection]:
    """Python decides a traced kernel's branches, before any register has a value."""
    match node:
        case ast.While(test=ast.Name(id=name)) if name in registers:
            yield Objection(
                node, f"the tracer can't loop on the register {name}: use nl.while_loop"
            )
        case ast.If(test=ast.Name(id=name)) if name in registers:
            remedy = "use an nl.fori_loop that runs once or not at all"
            yield Objection(node, f"the tracer can't branch on the register {name}: {remedy}")


def judge_name(node: ast.AST, name: str, call: ast.Call | None = None) -> Iterator[Objection]:
    """The objections to using, or calling, a library's dotted `name` in device code."""
    # AWS's kernels also reach the enums of nki.isa through this module, which has no page.
    name = name.replace("nki.isa.constants", "nki.isa")
    library, *parts = name.split(".")
    if name.startswith("neuronxcc.nki"):
        yield Objection(node, f"{name} is from the removed neuronxcc.nki: import nki instead")
    elif name in _NO_INSTRUCTION:
        yield Objection(node, f"{name} has no instruction on the chip: {_NO_INSTRUCTION[name]}")
    namespace = library
    for part in parts:
        members = namespaces().get(namespace)
        if members is None:
            return
        if part not in members:
            yield Objection(node, f"{namespace} has no {part}{suggestion(part, members)}")
            return
        namespace = f"{namespace}.{part}"
        if call and namespace == name and (signature := members[part]):
            yield from _judge_call(call, name, signature)


def _judge_call(call: ast.Call, name: str, signature: Signature) -> Iterator[Objection]:
    parameters, required = signature
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return
    if len(call.args) > len(parameters):
        yield Objection(call, f"{name} takes {len(parameters)} arguments, not {len(call.args)}")
    given = set(parameters[: len(call.args)])
    for keyword in call.keywords:
        if keyword.arg is None:
            return
        if keyword.arg not in parameters:
            hint = suggestion(keyword.arg, parameters) or f": it takes {', '.join(parameters)}"
            yield Objection(keyword, f"{name} has no argument {keyword.arg}{hint}")
        elif keyword.arg in given:
            yield Objection(keyword, f"{name} gets its argument {keyword.arg} twice")
        given.add(keyword.arg)
    if missing := [parameter for parameter in parameters[:required] if parameter not in given]:
        yield Objection(call, f"{name} is missing the required {', '.join(missing)}")
