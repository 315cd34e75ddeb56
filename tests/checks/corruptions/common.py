"""Seeded arguments, and the kinds of corruption that several ops share."""

import numpy as np

from nki_kernels import Quantized
from nki_kernels.cli.catalogue import CASES
from nki_kernels.cli.checking import as_results, formula
from tests.checks.cases import Random


def normal(*shape, dtype="bfloat16", seed=0):
    return Random(shape, dtype).make((seed, *shape)).copy()


def exact(op, arguments):
    return [np.array(result) for result in as_results(formula(op)(**arguments))]


def changed(*results, at=..., times=1, plus=0):
    """Some elements of the results with these numbers are off."""

    def corrupt(_op, _arguments, right):
        for index in results:
            right[index][at] = right[index][at] * times + plus
        return right

    return corrupt


def as_if(only=None, **changes):
    """The results, or only one, are those of other arguments. A function changes an argument."""

    def corrupt(op, arguments, right):
        new = {name: x(arguments[name]) if callable(x) else x for name, x in changes.items()}
        wrong = exact(op, arguments | new)
        return wrong if only is None else [*right[:only], wrong[only], *right[only + 1 :]]

    return corrupt


def zeroed(at):
    def change(array):
        array = array.copy()
        array[at] = 0
        return array

    return change


def through(dtype):
    return lambda array: array.astype(dtype).astype(array.dtype)


def truncated(_op, _arguments, right):
    """To bfloat16, and not rounded."""
    return [(right[0].astype("f4").view("u4") & 0xFFFF0000).view("f4"), *right[1:]]


def with_scales(change, name="b"):
    return as_if(**{name: lambda b: Quantized.of(b.codes, change(b.scales), b.format)})


def next_scale(name):
    return with_scales(lambda scales: np.roll(scales, 1, -2), name)


def verified(name):
    """The arguments of a case of `verify`."""
    return next(case for case in CASES if case.name == name).values


LAST_ROW, LAST_KEY = np.s_[..., -1, :], np.s_[:, :, -1]
