"""How many devices share each dimension of a problem."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from nki_kernels.core.op import Op
from nki_kernels.runtime.machine import chips_present, logical_cores
from nki_kernels.runtime.settings import current


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Devices per named dimension, as in `Mesh(m=4, n=2)`. A device is one logical NeuronCore.

    Each op has some of the dimensions. Devices are numbered with the later ones changing fastest.
    """

    batch: int
    m: int
    n: int
    k: int
    heads: int
    keys: int
    hidden: int
    inner: int
    experts: int

    def __init__(self, *positional: Any, **factors: int) -> None:
        if positional:
            raise TypeError(
                f"Mesh takes named dimensions, as in Mesh(m=4, n=2), and got {positional[0]!r}: "
                "to let the planner choose them, pass the number itself, as in mesh=8"
            )
        for name in factors:
            if name not in DIMENSIONS:
                raise ValueError(f"a mesh has no dimension {name!r}: use {', '.join(DIMENSIONS)}")
        for name in DIMENSIONS:
            object.__setattr__(self, name, _count(f"mesh dimension {name}", factors.get(name, 1)))

    @property
    def factors(self) -> dict[str, int]:
        """The dimensions that more than one device shares."""
        return {name: getattr(self, name) for name in DIMENSIONS if getattr(self, name) > 1}

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.factors.values())

    def coordinates(self) -> list[dict[str, int]]:
        """Each device's place along every dimension, by device number."""
        places = itertools.product(*(range(getattr(self, name)) for name in DIMENSIONS))
        return [dict(zip(DIMENSIONS, place, strict=True)) for place in places]

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={count}' for name, count in self.factors.items())})"


DIMENSIONS = tuple(Mesh.__annotations__)


def check_mesh(mesh: Any, op: Op) -> None:
    """Refuse a `mesh` argument that `op` can't use on this machine."""
    if mesh is None:
        return
    if unknown := [name for name in op.mesh if name not in DIMENSIONS]:
        raise ValueError(
            f"{op.name} is described as sharing {unknown[0]!r}, a dimension that Mesh lacks: "
            f"call that axis one of {', '.join(DIMENSIONS)}, or add it to Mesh's fields"
        )
    if isinstance(mesh, Mesh):
        for name in mesh.factors:
            if name not in op.mesh:
                raise ValueError(
                    f"mesh={mesh} shards {name}, a dimension that {op.name} lacks: "
                    f"use {', '.join(op.mesh)}"
                )
    elif not isinstance(mesh, Integral):
        raise TypeError(f"mesh={mesh!r} must be an nk.Mesh or a number of devices")
    _check_fits(mesh)


def device_count(mesh: Mesh | int) -> int:
    """The number of devices that a `mesh` argument asks for."""
    return mesh.size if isinstance(mesh, Mesh) else _count("mesh", mesh)


def meshes_within(devices: int, counts: Mapping[str, Sequence[int]]) -> Iterator[Mesh]:
    """Every mesh of at most that many devices that takes one of `counts` for each dimension."""
    if not counts:
        yield Mesh()
        return
    first, *rest = counts
    for count in (count for count in counts[first] if count <= devices):
        for mesh in meshes_within(devices // count, {name: counts[name] for name in rest}):
            yield Mesh(**{first: count}, **mesh.factors)


def _count(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what}={value!r} must be a whole number of devices")
    if int(value) < 1:
        raise ValueError(f"{what}={value} must be at least 1")
    return int(value)


def _check_fits(mesh: Any) -> None:
    settings = current()
    chip, lnc = settings.chip, settings.lnc
    if settings.mode == "baremetal" and chips_present():
        cores, owner = logical_cores(chip, lnc), "this process"
    else:
        cores, owner = chip.cores_per_host // lnc, f"the largest {chip.name} instance"
    if device_count(mesh) > cores:
        raise ValueError(
            f"mesh={mesh} needs {device_count(mesh)} devices, but {owner} has {cores} logical "
            f"cores at LNC {lnc}: use a mesh of at most {cores}"
        )
