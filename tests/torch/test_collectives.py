"""A parallelized module needs no more collectives than on stock PyTorch. No data is sent here."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

import nki_kernels.torch as nkt
from tests.torch.helpers import mlp_tensors


@pytest.fixture(scope="module")
def mesh():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


class Gated(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 32, bias), nn.Linear(16, 32, bias)
        self.down = nn.Linear(32, 16, bias)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def collectives(model, mesh, by_sequence):
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel()}
    plan["down"] = RowwiseParallel(output_layouts=Shard(1) if by_sequence else None)
    parallelize_module(model, mesh, plan)
    if by_sequence:
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        parallelize_module(model, mesh, gather)
    x = torch.ones(2, 6, 16, dtype=model.up.weight.dtype, requires_grad=True)
    with CommDebugMode() as traffic:
        model(x).sum().backward()
    return traffic.get_total_counts(), [each.grad.placements for each in model.parameters()]


@pytest.mark.parametrize("by_sequence", [False, True])
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, True), (torch.float32, False)])
def test_an_mlp(mesh, dtype, bias, by_sequence):
    ours = collectives(nkt.use_kernels(Gated(bias).to(dtype)), mesh, by_sequence)
    assert ours == collectives(Gated(bias).to(dtype), mesh, by_sequence)
    assert ours[0] == (4 if by_sequence else 3)


@pytest.mark.parametrize(("of_x", "count"), [(Replicate(), 1), (Shard(1), 2)])
def test_a_fused_mlp_sums_once_each_way(mesh, of_x, count):
    """Tokens that are sharded are gathered, and the sum is scattered."""
    tensors = mlp_tensors((2, 6, 16), 32, "norm_weight", dtype=torch.bfloat16)
    places = of_x, Shard(0), Shard(0), Shard(1), Replicate()
    x, *weights, norm_weight = (
        distribute_tensor(each, mesh, [place], src_data_rank=None).requires_grad_()
        for each, place in zip(tensors, places, strict=True)
    )
    with CommDebugMode() as forward:
        out = nkt.gated_mlp(x, *weights, norm_weight=norm_weight, residual=x)
    with CommDebugMode() as backward:
        out.backward(x.detach())
    assert (forward.get_total_counts(), backward.get_total_counts()) == (count, 2 * count - 1)
    assert [each.placements for each in (out, x.grad)] == [(of_x,)] * 2
    assert [each.grad.placements for each in weights] == [each.placements for each in weights]
