"""Tensors indexed by tile and by block."""

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

X = np.arange(300 * 60, dtype=np.float32).reshape(300, 60)
GRIDS = "t = nl.tiles(a, tile_shape=(128, 16)); g = nl.blocks(t, block_shape=(2, 3))\n"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("t.shape, t.tile_shape, t.element_shape", ((3, 4), (128, 16), (300, 60))),
        ("t[1].shape, t[:, 0].shape, t[1, 2].shape, t[1][2].shape", ((4,), (3,), (), ())),
        ("t[-1, -1].data.shape, t[-1].is_remainder, t[0, 0].is_remainder", ((44, 12), True, False)),
        ("g.shape, g.block_shape, g[0, 1].element_shape", ((2, 2), (2, 3), (256, 12))),
        ("nl.tiles(g[0, 0]).shape, nl.tiles(g[0, 0], tile_shape=(64, 8)).shape", ((2, 3), (4, 6))),
        ("t[:, ::2].index_step_elements, g.index_step_elements", ((128, 32), (256, 48))),
        ("t.is_data_representable, t[:2].is_data_representable", (False, True)),
        ("nl.tiles(a.reshape((3, 100, 60)), tile_shape=(64, 60))[2].element_shape", (100, 60)),
        (
            "nl.empty_like(g[0], buffer=nl.sbuf).shape, nl.empty_like(a).buffer == a.buffer",
            ((2,), True),
        ),
        ("nl.empty_like(t[0, 0], buffer=nl.sbuf, transpose_axes=(1, 0)).data.shape", (16, 128)),
    ],
)
def test_geometry(run, expression, expected):
    assert run(f"{GRIDS}return {expression}", X) == expected


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("t[2, 3]", X[256:, 48:]),
        ("t[1]", X[128:256]),
        ("t[0, ::2]", np.stack([X[:128, :16], X[:128, 32:48]], 1)),
        ("g[0, 0]", np.stack([X[:128, :48], X[128:256, :48]], 1)),
        ("nl.tiles(a.reshape((3, 100, 60)), tile_shape=(64, 60))[2, 1, 0]", X[264:]),
    ],
)
def test_the_data_of_a_selection(run, selection, expected):
    np.testing.assert_array_equal(run(f"{GRIDS}return out(nl.load({selection}.data))", X), expected)


@pytest.mark.parametrize(
    "allocation",
    [
        "nl.empty_like(g[i, j], buffer=nl.sbuf)",
        "nl.alloc_blocks(tile_shape=(128, 16), block_shape=(2, 3), buffer=nl.sbuf, dtype=float32, "
        "element_shape=g[i, j].element_shape)",
    ],
)
def test_blocks_go_in_whole_and_come_out_by_tile(run, allocation):
    body = f"""{GRIDS}
result = shared(*a.shape)
for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
    staged = {allocation}
    nisa.dma_copy(staged.data, g[i, j].data)
    block = nl.blocks(result, tile_shape=(128, 16), block_shape=(2, 3))[i, j]
    source, target = nl.tiles(staged), nl.tiles(block)
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            nisa.dma_copy(target[row, column].data, nl.negative(source[row, column].data))
return result
"""
    np.testing.assert_array_equal(run(body, X), -X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t.data", "select its partial tiles apart"),
        ("t[3]", "no compile-time index or slice"),
        ("t[0, 0, 0]", "3 indices"),
        ("nl.tiles(a)", "tile_shape must be a tuple of 2 positive"),
        ("nl.tiles(a, tile_shape=(128, 0))", "positive integers"),
        ("nl.blocks(t, block_shape=(2,))", "block_shape must be"),
        ("nl.tiles(t[:, ::2], tile_shape=(128, 8))", "don't lie side by side"),
        ("nl.empty_like(t[0, 0], transpose_axes=(1, 0))", "buffer nl.sbuf"),
    ],
)
def test_errors(run, body, message):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*{message}"):
        run(GRIDS + body, X)
