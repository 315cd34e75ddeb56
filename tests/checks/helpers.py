"""How every test holds a result to its reference: by the commands' own check, and by its dtype."""

import inspect

import numpy as np

from nki_kernels import Quantized, Spec
from nki_kernels.arrays import as_dtype
from nki_kernels.cli.checking import as_results, check
from nki_kernels_reference.matmul import result_dtype


def checked(op, *arrays, **options):
    """Call an op, such as `nk.matmul`, check every element of its results, and return them."""
    returned = op(*arrays, **options)
    assert_agrees(op.__name__, inspect.signature(op).bind(*arrays, **options).arguments, returned)
    return returned


def assert_agrees(op, arguments, returned):
    """Check what the named op returned, and give the largest share of a tolerance that it uses."""
    results = as_results(returned)
    assert [result.dtype for result in results] == result_dtypes(op, arguments), "wrong dtypes"
    agreements = check(op, dict(arguments), results)
    wrong = [
        f"result {index} of {op}: {each}, {each.tolerance_used:.3g} times its tolerance"
        for index, each in enumerate(agreements)
        if each.wrong
    ]
    assert not wrong, "; ".join(wrong)
    return max(each.tolerance_used for each in agreements)


def result_dtypes(op, arguments):
    """A quantized weight counts as one in the dtype of what it multiplies, which comes first."""
    first = next(iter(arguments.values()))
    weights = [name for name, value in arguments.items() if isinstance(value, Quantized)]
    arguments = arguments | {name: Spec(arguments[name].shape, first.dtype) for name in weights}
    return [as_dtype(dtype) for dtype in _DTYPES[op](**arguments)]


def _attention_dtypes(q, out_dtype=None, return_lse=False, **_):
    return [out_dtype or q.dtype] + ["float32"] * return_lse


def _gradient_dtypes(q, bias=None, sinks=None, bias_grad=True, grad_dtype=None, **_):
    sources = (q, q, q, bias if bias_grad else None, sinks)
    return [grad_dtype or np.asarray(source).dtype for source in sources if source is not None]


def _mlp_dtypes(x, out_dtype=None, save=False, **_):
    return [out_dtype or x.dtype] + [x.dtype] * 2 * save


def _mlp_gradient_dtypes(**given):
    names = ("x", "w_gate", "w_up", "w_down", "gate_bias", "up_bias")
    wanted = (given.get(name) for name in names if given.get(f"{name}_grad", True))
    return [source.dtype for source in wanted if isinstance(source, np.ndarray)]


def _loss_gradient_dtypes(**given):
    names = [name for name in ("x", "weight", "bias") if given.get(f"{name}_grad", True)]
    # Neither an absent bias nor the stand-in for a quantized weight has a gradient.
    return [given[name].dtype for name in names if isinstance(given.get(name), np.ndarray)]


def _moe_gradient_dtypes(**arguments):
    names = ("x", "w_gate_up", "w_down", "expert_weights", "gate_up_bias", "down_bias")
    sources = [arguments.get(name) for name in names if arguments.get(f"{name}_grad", True)]
    return [source.dtype for source in sources if isinstance(source, np.ndarray)]


_DTYPES = {
    "matmul": lambda a, b, **options: [result_dtype(a.dtype, b.dtype, **options)],
    "matmul_chain": lambda a, **_: [a.dtype],
    "gated_mlp": _mlp_dtypes,
    "gated_mlp_backward": _mlp_gradient_dtypes,
    "gated_activation": lambda gate, **_: [gate.dtype],
    "gated_activation_backward": lambda gate, **_: [gate.dtype] * 2,
    "grouped_matmul": lambda a, out_dtype=None, **_: [out_dtype or a.dtype],
    "route": lambda **_: ["float32", "int32"],
    "route_backward": lambda logits, **_: [logits.dtype],
    "moe": lambda x, out_dtype=None, save=False, **_: [out_dtype or x.dtype] + [x.dtype] * 2 * save,
    "moe_backward": _moe_gradient_dtypes,
    "grouped_outer": lambda left, out_dtype=None, **_: [out_dtype or left.dtype],
    "linear_cross_entropy": lambda return_lse=False, **_: ["float32"] * (1 + return_lse),
    "linear_cross_entropy_backward": _loss_gradient_dtypes,
    "softmax": lambda x, **_: [x.dtype],
    "softmax_backward": lambda out, **_: [out.dtype],
    "rms_norm": lambda x, **_: [x.dtype],
    "rms_norm_backward": lambda x, weight, **_: [x.dtype, weight.dtype],
    "qkv_projection": lambda x, save=False, **_: [x.dtype] * (3 + 2 * save),
    "swap_heads": lambda x, **_: [x.dtype],
    "rope": lambda x, **_: [x.dtype],
    "rope_backward": lambda d_out, **_: [d_out.dtype],
    "activation_backward": lambda d_out, out_dtype=None, **_: [out_dtype or d_out.dtype],
    "attention": _attention_dtypes,
    "varlen_attention": _attention_dtypes,
    "decode_attention": _attention_dtypes,
    "append_kv": lambda k_cache, **_: [k_cache.dtype] * 2,
    "attention_backward": _gradient_dtypes,
    "varlen_attention_backward": _gradient_dtypes,
}
