"""Data and strategies that the sharding tests share."""

import numpy as np
from hypothesis import strategies as st

import nki_kernels as nk

MACHINES = st.sampled_from(
    [
        {"target": target, "lnc": lnc}
        for target, lnc in [("trn2", 2), ("trn2", 1), ("trn1", 1), ("trn3", 2)]
    ]
)


def normal(seed, shape, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def meshes(dimensions, most):
    """Meshes of up to `most` devices, each factor small enough to leave room for the others."""
    factors = st.fixed_dictionaries({name: st.sampled_from([1, 2, 3, 5, 1]) for name in dimensions})
    return factors.map(lambda chosen: nk.Mesh(**chosen)).filter(lambda mesh: mesh.size <= most)
