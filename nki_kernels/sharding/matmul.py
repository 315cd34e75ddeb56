"""A matmul over batch, m, n and k. Partial sums over k meet in a kernel that has the epilogue."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.plan.matmul_problem import sum_dtype
from nki_kernels.sharding.describe import layout_to_run
from nki_kernels.sharding.execute import Arrays, execute
from nki_kernels.sharding.layout import Layout, Shard, Tensor
from nki_kernels.sharding.merge import sum_partials
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.partition import boxes_of, split
from nki_kernels.sharding.planner import whole_tiles

EPILOGUE = ("scale", "bias", "activation", "residual", "out_dtype")


@dataclass(frozen=True)
class ShardedMatmul:
    """The shapes of a matmul. `epilogue` has scale, bias and residual, where they are arrays."""

    a: Spec
    b: Spec
    out_dtype: np.dtype
    compute_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    epilogue: tuple[tuple[str, Spec], ...] = ()
    op = "matmul"

    @property
    def batch(self) -> dict[str, int]:
        """The leading dimensions. They broadcast, so they can't be flattened into one."""
        sizes = np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        return {f"batch{axis}" if len(sizes) > 1 else "batch": n for axis, n in enumerate(sizes)}

    @property
    def matrix(self) -> dict[str, int]:
        m, k = self.a.shape[-2:][:: -1 if self.transpose_a else 1]
        return {"m": m, "n": self.b.shape[-2 if self.transpose_b else -1], "k": k}

    def layout(self, mesh: Mesh) -> Layout:
        batch, matrix = self.batch, self.matrix
        a_axes = (*batch, *(("k", "m") if self.transpose_a else ("m", "k")))
        b_axes = (*batch, *(("n", "k") if self.transpose_b else ("k", "n")))
        out_axes = (*batch, "m", "n")
        out = Spec((*batch.values(), matrix["m"], matrix["n"]), self.out_dtype)
        epilogue = {name: Tensor.of(spec, out_axes) for name, spec in self.epilogue}
        return Layout(
            self.op,
            mesh,
            operands={"a": Tensor.of(self.a, a_axes), "b": Tensor.of(self.b, b_axes), **epilogue},
            results={"out": Tensor.of(out, out_axes)},
            shards=self._shards(mesh),
            merge_operands=tuple(epilogue),
            round_along=tuple((name,) for name in out_axes),
        )

    def flops(self, shard: Shard) -> float:
        spans = shard.spans.items()
        return 2.0 * math.prod(whole_tiles(len(s)) if d in ("m", "k") else len(s) for d, s in spans)

    def _shards(self, mesh: Mesh) -> tuple[Shard, ...]:
        batch = self.batch
        items = split(range(math.prod(batch.values())), mesh.batch)
        cuts = {name: split(range(size), getattr(mesh, name)) for name, size in self.matrix.items()}
        shards = []
        for device, place in enumerate(mesh.coordinates()):
            spans = {name: parts[place[name]] for name, parts in cuts.items()}
            if all(spans.values()):
                for box in boxes_of(items[place["batch"]], tuple(batch.values())):
                    shards.append(Shard(device, dict(zip(batch, box, strict=True)) | spans))
        return tuple(shards)


def sharded_matmul(
    plain: Callable[..., Array], a: Array, b: Array, mesh: Mesh | int, **options: Any
) -> Array:
    """`plain(a, b, **options)` on a mesh. The arguments have been checked, and none is empty."""
    arrays = {
        n: options[n] for n in ("scale", "bias", "residual") if getattr(options[n], "ndim", 0)
    }
    problem = ShardedMatmul(
        Spec.of(a),
        Spec.of(b),
        as_dtype(options["out_dtype"]),
        str(options["compute_dtype"] or a.dtype.name),
        options["transpose_a"],
        options["transpose_b"],
        tuple((name, Spec.of(array)) for name, array in arrays.items()),
    )
    layout = layout_to_run(problem, mesh)
    if layout is None:
        return plain(a, b, **options)
    epilogue = {name: options[name] for name in EPILOGUE}
    if layout.partials:
        sums = sum_dtype(a.dtype.name, options["out_dtype"], problem.matrix["k"])
        options |= dict.fromkeys(EPILOGUE) | {"out_dtype": sums}

    def run_shard(shard: Shard, cut: Arrays) -> Arrays:
        return {"out": plain(cut.pop("a"), cut.pop("b"), **options | cut)}

    def run_merge(partials: dict[str, list[Array]], cut: Arrays) -> Arrays:
        return {"out": sum_partials(partials["out"], **epilogue | cut)}

    return execute(layout, {"a": a, "b": b, **arrays}, run_shard, run_merge)["out"]
