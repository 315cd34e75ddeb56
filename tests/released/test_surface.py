"""A program written against the last release keeps working: today's surface includes that one."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def breaks(old, new):
    """Why a call that the parameters `old` took would fail, or mean something else, with `new`."""
    (old_order, old_defaults), (new_order, new_defaults) = _read(old), _read(new)
    if new_order[: len(old_order)] != old_order:
        yield f"the positional parameters were {old_order}, and are {new_order}"
    for name, default in old_defaults.items():
        if name not in new_defaults:
            yield f"{name} is gone"
        elif default not in (None, new_defaults[name]):
            yield f"the default of {name} was {default}, and is {new_defaults[name]}"
    for name, default in new_defaults.items():
        if name not in old_defaults and default is None and not name.startswith("*"):
            yield f"{name} is new, and has no default"


def _read(parameters):
    """The positional names in order, and each name's default or None."""
    order, defaults, positional = [], {}, True
    for parameter in parameters:
        name, _, default = parameter.partition("=")
        if name.startswith("*"):
            positional = False
            name = "*" if name == "*" else "**kwargs" if name.startswith("**") else "*args"
        elif positional:
            order.append(name)
        if name != "*":
            defaults[name] = default or None
    return order, defaults


def changes_at(path):
    old = RELEASED["names"][path]
    try:
        new = surface.describe(path)
    except (ImportError, AttributeError) as error:
        yield f"it is gone ({error})"
        return
    yield from breaks(old.get("parameters", []), new.get("parameters", []))
    for base in set(old.get("bases", ())) - set(new.get("bases", ())):
        yield f"it is no longer a {base}"
    for name, parameters in old.get("members", {}).items():
        if name not in new["members"]:
            yield f".{name} is gone"
        elif (parameters is None) != (new["members"][name] is None):
            yield f".{name} changed between a method and a value"
        elif parameters:
            yield from (f".{name}: {why}" for why in breaks(parameters, new["members"][name]))


@pytest.mark.parametrize("module", sorted({path.partition(":")[0] for path in RELEASED["names"]}))
def test_names_keep_their_arguments_and_fields(module):
    if module == "nki_kernels.torch":
        pytest.importorskip("torch")
    paths = [path for path in RELEASED["names"] if path.startswith(f"{module}:")]
    assert [f"{path}: {why}" for path in paths for why in changes_at(path)] == []


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_torch_ops_keep_their_schemas(name):
    parse = pytest.importorskip("torch")._C.parse_schema
    old, new = RELEASED["schemas"][name], surface.schemas()[name]
    assert parse(new).is_backward_compatible_with(parse(old)), f"{old}\nbecame\n{new}"


@pytest.mark.parametrize("command", sorted({flag.split()[0] for flag in RELEASED["flags"]}))
def test_commands_keep_their_flags(command):
    today = surface.flags()
    for flag in (flag for flag in RELEASED["flags"] | today if flag.split()[0] == command):
        assert flag in today, f"{flag} is gone"
        new, old = today[flag], RELEASED["flags"].get(flag, {"required": False})
        assert old["required"] or not new["required"], f"{flag} has become required"
        if flag in RELEASED["flags"]:
            assert new["switch"] == old["switch"], flag
            assert new["many"] or not old["many"], flag
            assert old["required"] or new["default"] == old["default"], flag


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("a b=1 * c=2 d=3", True),
        ("a=0 b=1 c=2 **more", True),
        ("b=1 a * c=2", False),
        ("a * b=1 c=2", False),
        ("a x=0 b=1 * c=2", False),
        ("a b * c=2", False),
        ("a b=1 * c=3", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, fine):
    assert (list(breaks(["a", "b=1", "*", "c=2"], new.split())) == []) == fine
