"""The reference, against PyTorch's attention on keys gathered by plain loops."""

import numpy as np
import pytest

from nki_kernels_reference.decode_attention import decode_attention
from tests.decode.helpers import step

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("window", [None, 6])
def test_matches_pytorch(page_size, window):
    arrays, options = step([19, 3], 24, 3, 8, page_size=page_size, heads=4, kv_heads=2)
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in arrays[:3])
    got = decode_attention(*arrays, window=window, **options)
    for sequence, length in enumerate(arrays[3].tolist()):
        places = [(sequence, key) for key in range(length)]
        if page_size:
            pages = options["block_table"][sequence]
            places = [(pages[key // page_size], key % page_size) for key in range(length)]
        keys, values = (torch.stack([x[i, :, j] for i, j in places], dim=1) for x in (k, v))
        behind = torch.arange(length - 3, length)[:, None] - torch.arange(length)
        mask = (behind >= 0) & (behind < (window or length))
        want = torch.nn.functional.scaled_dot_product_attention(
            q[sequence], keys, values, mask, enable_gqa=True
        )
        np.testing.assert_allclose(got[sequence], want, atol=1e-12)
