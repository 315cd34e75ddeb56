"""Checks of the arguments that the dense and the ragged backward pass add to their forward's."""

from collections.abc import Iterable, Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan


def check_upstream(
    given: Mapping[str, Any],
    arguments: Mapping[str, Any],
    out: dict[str, int],
    lse: dict[str, int],
    is_row_stats: bool = False,
) -> dict[str, Any]:
    """The forward's results and their gradients. `out` and `lse` are the sizes of their axes."""

    def check(name: str, dtypes: set[str], axes: dict[str, int]) -> Array:
        if given[name] is None:
            raise TypeError(
                f"{name} is None: get out and lse from the forward pass with return_lse=True, "
                "and pass the gradient of out as d_out"
            )
        array, shape = checks.array(name, given[name], sorted(dtypes)), tuple(axes.values())
        if tuple(array.shape) != shape:
            names = ", ".join(axes)
            raise ValueError(f"{name} has shape {tuple(array.shape)}: pass ({names}), {shape}")
        return array

    dtype = arguments["q"].dtype.name
    return {
        "out": check("out", {dtype, "float32"}, out),
        "lse": check("lse", {"float32"}, lse | {"2": 2} if is_row_stats else lse),
        "d_out": check("d_out", {dtype}, out),
        "d_lse": None if given.get("d_lse") is None else check("d_lse", {"float32"}, lse),
        "row_sums": None,
    }


def gradient_dtypes(
    arguments: Mapping[str, Any], inputs: Iterable[str], grad_dtype: Any
) -> dict[str, str]:
    """For those of the inputs that are given."""
    dtypes = {f"d{x}": arguments[x].dtype.name for x in inputs if arguments[x] is not None}
    if grad_dtype is None:
        return dtypes
    return dict.fromkeys(dtypes, checks.dtype_name("grad_dtype", grad_dtype, checks.FLOATS))


def check_plan(plan: Any, forward_plan: type) -> AttentionBackwardPlan:
    """The forward's plan is taken too, and pins nothing. So is a dict that could be either's."""
    has_its_fields = isinstance(plan, Mapping) and set(plan) <= set(vars(forward_plan()))
    is_forwards = isinstance(plan, forward_plan) or has_its_fields
    return checks.plan(None if is_forwards else plan, AttentionBackwardPlan)
