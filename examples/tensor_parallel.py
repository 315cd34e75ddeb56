"""A tensor-parallel MLP and ring attention across processes, against one process's PyTorch.

torchrun --nproc-per-node 2 examples/tensor_parallel.py [--device neuron]
"""

import argparse
import copy
from typing import Any

import torch
import torch.distributed as dist
from comparison import relative_error, require
from torch import nn
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nki_kernels.torch as nkt


def mlp(mesh: DeviceMesh) -> None:
    stock: Any = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    model = nkt.replace_linears(copy.deepcopy(stock)).to(mesh.device_type)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = torch.randn(100, 128)
    found, expected = model(x.to(mesh.device_type)), stock(x)
    found.square().sum().backward()
    expected.square().sum().backward()
    gradient = model[0].weight.grad.full_tensor().cpu()
    error = max(
        relative_error(found.cpu(), expected), relative_error(gradient, stock[0].weight.grad)
    )
    require(error < 1e-4, f"rank {mesh.get_rank()}: the MLP and its gradient agree ({error:.1e})")


def ring(mesh: DeviceMesh) -> None:
    q, k, v = torch.randn(3, 1, 4, 600, 64)
    shards = (distribute_tensor(x, mesh, [Shard(2)]) for x in (q, k, v))
    found = nkt.ring_attention(*shards, causal=True).full_tensor().cpu()
    error = relative_error(
        found, nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    )
    require(error < 1e-4, f"rank {mesh.get_rank()}: ring attention agrees ({error:.1e})")


def main(device: str) -> None:
    dist.init_process_group("neuron" if device == "neuron" else "gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    mlp(mesh)
    ring(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "neuron"), default="cpu")
    main(parser.parse_args().device)
