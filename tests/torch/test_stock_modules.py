"""The kernels among PyTorch's own machinery: its encoder's fast path, and FSDP's freed storage."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_close, random_tensors


def encoder_layer(**options):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("build", "launches"),
    [
        (encoder_layer, 5),
        (lambda: encoder_layer(activation="gelu", norm_first=True), 5),
        (lambda: nn.TransformerEncoder(encoder_layer(), 2), 10),
    ],
)
def test_an_encoder_runs_the_kernels_in_inference(build, launches, padded):
    stock = build().eval()
    model = copy.deepcopy(nkt.use_kernels(copy.deepcopy(stock)))
    (x,) = random_tensors((2, 3, 8))
    padding = torch.arange(3) >= torch.tensor([[3], [2]]) if padded else None
    with torch.no_grad(), nkt.profile() as profile:
        found = model(x, src_key_padding_mask=padding)
    assert profile.count == launches
    assert_close(found, stock(x, src_key_padding_mask=padding))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_operands_results_and_gradients_can_all_be_freed(dtype):
    leaves = random_tensors((1, 2, 3, 8), (8, 8), (8,), dtype=dtype)
    x, weight, bias = (leaf.requires_grad_() for leaf in leaves)
    keep, lengths = torch.ones(3, 3, dtype=torch.bool), torch.tensor([2])
    hidden = nkt.linear(x, weight, bias)
    results = [hidden, nkt.attention(hidden, x, x, mask=keep)]
    results.append(nkt.decode_attention(hidden[:, :, :1], x, x, lengths))
    gradients = torch.autograd.grad([result.sum() for result in results], leaves)
    for tensor in (*leaves, keep, lengths, *results, *gradients):
        assert tensor.untyped_storage().resizable()


@pytest.fixture
def one_rank():
    store = torch.distributed.HashStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("first", ["kernels", "shards"])
def test_a_fully_sharded_model_trains(one_rank, first):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    model = copy.deepcopy(stock)
    if first == "kernels":
        nkt.replace_linears(model)
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=one_rank)
    nkt.replace_linears(model)
    (x,) = random_tensors((5, 8))
    with nkt.profile() as profile:
        for each in (model, stock):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
            for _ in range(2):
                each(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert profile.count >= 2 * 5
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.full_tensor(), theirs)
