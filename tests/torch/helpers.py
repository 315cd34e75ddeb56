"""Comparing with PyTorch in float64, and starting scripts and torchrun jobs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parents[2]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
MOVES = {"cat", "clone", "_unsafe_view", "index", "index_put", "scatter", "constant_pad_nd"}
MOVES |= {"copy", "full_like"}
MOVES |= {"stack", "_to_copy", "zeros_like", "new_zeros", "new_ones", "new_full", "new_empty"}


def assert_no_arithmetic(op, args):
    """One of PyTorch's ops may compute indices, but may only move floats."""
    if any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tree_leaves(args)):
        assert op.is_view or op.overloadpacket.__name__ in MOVES, f"{op} is a kernel's work"


class NoArithmetic(TorchDispatchMode):
    """Holds PyTorch to that, around our ops and within them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten":
            assert_no_arithmetic(op, args)
            return op(*args, **kwargs or {})
        with self:
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})


def assert_only_kernels(function, tensors):
    """PyTorch does no arithmetic, in forward or in backward."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    d_out = weights_for(function(*tensors))
    with NoArithmetic():
        torch.autograd.grad(function(*leaves), leaves, d_out)


def random_tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_close(found, expected, dtype=None):
    """Within the dtype's tolerance, relative to the largest expected value."""
    assert found.shape == expected.shape
    largest = max(expected.abs().max().item(), 1e-1) if expected.numel() else 1
    tolerance = TOLERANCES[dtype or found.dtype] * largest
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=tolerance)


def weights_for(out):
    """A gradient for `out` that every dtype holds exactly."""
    return (torch.arange(out.numel()).reshape(out.shape) % 5 - 1.5).to(out)


def value_and_gradients(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, weights_for(out), materialize_grads=True)]


def assert_same_function(ours, stock, tensors):
    """The value and every gradient agree with PyTorch's in float64."""
    found = value_and_gradients(ours, tensors)
    expected = value_and_gradients(stock, [x.double() for x in tensors])
    assert found[0].dtype == tensors[0].dtype
    for result, wanted in zip(found, expected, strict=True):
        assert_close(result, wanted, tensors[0].dtype)


def plain_attention(q, k, v, keep=None, bias=0, softcap=None, sinks=None):
    """The output and log-sum-exp, by the formula."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + bias
    if keep is not None:
        scores = scores.masked_fill(~keep, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def plain_grouped_matmul(a, b, sizes, bias=0, activation=None):
    groups = torch.arange(len(sizes)).repeat_interleave(sizes)
    sums = torch.einsum("rk,rkn->rn", a[: len(groups)], b[groups])
    out = ACTIVATIONS[activation](sums + (torch.zeros_like(b[:, 0]) + bias)[groups])
    return torch.nn.functional.pad(out, (0, 0, 0, len(a) - len(groups)))


def plain_cross_entropy(x, weight, labels, bias=None, softcap=None, divisor=1, **options):
    logits = torch.nn.functional.linear(x, weight, bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    out = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return (out.reshape(labels.shape) if out.ndim else out) / divisor


def plain_rope(x, cos, sin):
    """On the first columns of each head, in halves."""
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = part.chunk(2, -1)
    return torch.cat((part * cos[:, None] + torch.cat((-b, a), -1) * sin[:, None], rest), -1)


def plain_gating(gate, up, activation="silu", limit=torch.inf, alpha=1, up_offset=0):
    activated = ACTIVATIONS[activation](alpha * gate.clamp(max=limit)) / alpha
    return activated * (up.clamp(-limit, limit) + up_offset)


def plain_mlp(
    x, w_gate, w_up, w_down, norm_weight=None, residual=0, gate_bias=0, up_bias=0, down_bias=0,
    eps=1e-6, norm_offset=0, **gating,
):  # fmt: skip
    if norm_weight is not None:
        x = torch.nn.functional.rms_norm(x, x.shape[-1:], norm_offset + norm_weight, eps)
    middle = plain_gating(x @ w_gate.T + gate_bias, x @ w_up.T + up_bias, **gating)
    return middle @ w_down.T + down_bias + residual


def plain_moe(x, w_gate_up, w_down, ids, weights, biases=(0, 0), **gating):
    """Every expert on every token."""
    gate, up = (torch.einsum("th,eih->tei", x, w_gate_up) + biases[0]).chunk(2, -1)
    terms = torch.einsum("tei,ehi->teh", plain_gating(gate, up, **gating), w_down) + biases[1]
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(w_down)))).sum(1)
    return torch.einsum("te,teh->th", shares, terms)


def mlp_tensors(shape, inner, *terms, dtype=torch.float32):
    """x, the three weights, and the named terms."""
    hidden = shape[-1]
    shapes = {"residual": shape, "gate_bias": (inner,), "up_bias": (inner,)}
    weights = (inner, hidden), (inner, hidden), (hidden, inner)
    named = (shapes.get(name, (hidden,)) for name in terms)
    x, *others = random_tensors(shape, *weights, *named, dtype=dtype)
    return [x, *(each / 4 for each in others)]


def with_terms(mlp, *names, adds_x=False, **options):
    """An MLP as a function of `mlp_tensors`."""

    def call(*tensors):
        terms = dict(zip(names, tensors[4:], strict=True))
        return mlp(*tensors[:4], **terms, **options, **{"residual": tensors[0]} if adds_x else {})

    return call


def causal_window(queries, keys, window=None):
    """Which keys each query sees, with the last query on the last key."""
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (age >= 0) & (age < (window or keys))


def python(*arguments, timeout=1800, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    return subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout
    )


def torchrun(processes, *arguments):
    """Run a job of this many processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return python("-m", "torch.distributed.run", *options, *arguments, GLOO_SOCKET_IFNAME=loopback)


def assert_succeeded(job):
    assert job.returncode == 0, job.stdout[-3000:] + job.stderr[-6000:]


def plain_qkv(
    x, wq, wk, wv, head_dim, cos=None, sin=None, norm_offset=0, out_layout="HND", **terms
):
    def normed(x, name):
        if name not in terms:
            return x
        return torch.nn.functional.rms_norm(x, x.shape[-1:], norm_offset + terms[name], 1e-6)

    results = []
    for name, weight in zip("qkv", (wq, wk, wv), strict=True):
        sums = normed(x, "norm_weight") @ weight.T + terms.get(f"{name}_bias", 0)
        heads = normed(sums.unflatten(2, (-1, head_dim)), f"{name}_norm_weight").transpose(1, 2)
        heads = heads if name == "v" or cos is None else plain_rope(heads, cos, sin)
        results.append(heads if out_layout == "HND" else heads.transpose(1, 2))
    return (*results, x) if terms.get("return_x") else tuple(results)


def qkv_tensors(shape, heads, kv_heads, dim, *terms, dtype=torch.float32):
    """x, the three weights, and the named terms."""
    rows = {"q": heads * dim, "k": kv_heads * dim, "v": kv_heads * dim}
    lengths = {f"{name}_bias": count for name, count in rows.items()} | {"norm_weight": shape[-1]}
    shapes = [(count, shape[-1]) for count in rows.values()]
    x, *others = random_tensors(
        shape, *shapes, *((lengths.get(n, dim),) for n in terms), dtype=dtype
    )
    return [x, *(each / 4 for each in others)]
