"""The arithmetic of RoPE on tiles whose last axis is the rotary part of a head.

`cos` and `sin` have the shape of `x`, or are broadcast to it. If they also have its dtype, the two
products are rounded to that, as in PyTorch, and in 16 bits take half the time.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .blocks import new_tile


def rotate(
    dst: nl.NkiTensor, x: nl.NkiTensor, cos: nl.NkiTensor, sin: nl.NkiTensor, interleaved: bool
) -> None:
    """dst = x * cos + quarter_turn(x) * sin. `dst` may be `x`."""
    nisa.tensor_tensor(dst, _product(x, cos), _turned_product(x, sin, interleaved), op=nl.add)


def rotate_back(
    dst: nl.NkiTensor, x: nl.NkiTensor, cos: nl.NkiTensor, sin: nl.NkiTensor, interleaved: bool
) -> None:
    """The transpose of `rotate`, and so its gradient: a rotation by the opposite angle."""
    turned = quarter_turn(_product(x, sin), interleaved)
    nisa.tensor_tensor(dst, _product(x, cos), turned, op=nl.subtract)


def quarter_turn(x: nl.NkiTensor, interleaved: bool) -> nl.NkiTensor:
    """Each pair (a, b) as (-b, a). The scalar engine does it, which has no other work here."""
    turned = new_tile(x.shape, x.dtype)
    (a, b), (first, second) = _pairs(x, interleaved), _pairs(turned, interleaved)
    nisa.activation(dst=first, op=nl.copy, data=b, scale=-1.0)
    nisa.activation(dst=second, op=nl.copy, data=a)
    return turned


def _turned_product(x: nl.NkiTensor, sin: nl.NkiTensor, interleaved: bool) -> nl.NkiTensor:
    """quarter_turn(x) * sin. In float32, with up to 3 axes, two half products save the turn."""
    if x.dtype == sin.dtype != nl.float32 or len(x.shape) > 3:
        return _product(quarter_turn(x, interleaved), sin)
    product = new_tile(x.shape)
    (a, b), sins, halves = (_pairs(each, interleaved) for each in (x, sin, product))
    for half, other, sign, table in zip(halves, (b, a), (-1.0, 1.0), sins, strict=True):
        nisa.scalar_tensor_tensor(half, other, nl.multiply, sign, nl.multiply, table)
    return product


def _pairs(x: nl.NkiTensor, interleaved: bool) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Views of the first and of the second element of every pair."""
    axis, width = len(x.shape) - 1, x.shape[-1]
    if interleaved:
        return x.slice(axis, 0, width, 2), x.slice(axis, 1, width, 2)
    return x.slice(axis, 0, width // 2), x.slice(axis, width // 2, width)


def _product(x: nl.NkiTensor, table: nl.NkiTensor) -> nl.NkiTensor:
    product = new_tile(x.shape, x.dtype if x.dtype == table.dtype else nl.float32)
    nisa.tensor_tensor(dst=product, data1=x, data2=table, op=nl.multiply)
    return product
