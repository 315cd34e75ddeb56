"""The statistics of the mask. The other tests hold the kernels to this very mask."""

import numpy as np
import pytest

from nki_kernels_reference.dropout import dropout_mask

SIGMAS = 6
"""One in 500 million independent trials lies further out."""


def standardized(shape, rate, seed):
    return (dropout_mask(shape, rate, seed) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def assert_uncorrelated(rows):
    """Each pair of rows, and all pairs together: their correlations spread as chance's do."""
    count, length = rows.shape
    z = (rows @ rows.T)[np.triu_indices(count, 1)] / np.sqrt(length)
    assert np.abs(z).max() < SIGMAS
    assert abs(z.mean()) < SIGMAS / np.sqrt(z.size)
    assert abs(z.var() - 1) < SIGMAS * np.sqrt(2 / z.size)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_in_each_head_row_and_column(rate):
    z = standardized((1, 2, 1024, 1024), rate, 1)
    for axes in [(0, 1, 2, 3), (2, 3), (1, 3), (1, 2)]:
        sums = z.sum(axes)
        assert np.abs(sums).max() < SIGMAS * np.sqrt(z.size / sums.size)


def test_the_ends_of_the_range_keep_all_and_nothing():
    assert dropout_mask((1, 1, 300, 300), 1e-9, 0).all()
    assert not dropout_mask((1, 1, 300, 300), 1, 0).any()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rows_are_independent_and_so_are_keys(rate):
    assert_uncorrelated(standardized((1, 1, 512, 4096), rate, 2)[0, 0])
    assert_uncorrelated(standardized((1, 1, 4096, 512), rate, 2)[0, 0].T)


def test_heads_and_batch_entries_are_independent():
    assert_uncorrelated(standardized((8, 32, 64, 64), 0.3, 3).reshape(256, -1))


def test_consecutive_seeds_are_independent():
    masks = [standardized((1, 2, 48, 48), 0.3, seed).ravel() for seed in range(200)]
    assert_uncorrelated(np.stack(masks))


@pytest.mark.parametrize("axes", [(2, 3), (1, 2), (1, 3)])
def test_the_corners_of_a_rectangle_are_independent(axes):
    """A mask made of a row's number plus a column's fails this, though its pairs may pass."""
    z = standardized((1, 16, 256, 256), 0.5, 4)
    for axis in axes:
        z = np.multiply(*np.split(z, 2, axis))
    assert abs(z.sum()) < SIGMAS * np.sqrt(z.size)


def test_the_mask_is_not_symmetric():
    z = standardized((1, 1, 512, 512), 0.5, 5)[0, 0]
    assert abs(np.triu(z * z.T, 1).sum()) < SIGMAS * 512 / np.sqrt(2)
