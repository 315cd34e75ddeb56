"""What each rank checks: `torchrun -m tests.models.parallel_job FOLDER CHECK...`."""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import nki_kernels.torch as nkt
from tests.models.helpers import batch, generate, labelled, launched, stock_model, twins
from tests.torch.helpers import assert_close


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def assert_same_whole_grads(model, stock):
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), whole(theirs.grad), rtol=1e-3, atol=1e-4)


def tensor_parallel(folder):
    for kind, changes in (("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {})):
        if dist.get_rank() == 0:
            stock_model(kind, **changes).save_pretrained(f"{folder}/{kind}")
        dist.barrier()
        model, stock = (
            transformers.AutoModelForCausalLM.from_pretrained(
                f"{folder}/{kind}",
                attn_implementation="eager",
                distributed_config=DistributedConfig(tp_size=dist.get_world_size()),
            )
            for _ in range(2)
        )
        nkt.use_kernels(model)
        assert sum(isinstance(x, nkt.Linear) for x in model.modules()) == 8
        with nkt.profile() as launches:
            assert_close(*(generate(each, batch(6, 2), 2) for each in (model, stock)))
        assert launched(launches)["gated_mlp"] == 2
        assert launched(launches)["qkv_projection_cached"] == 2

        losses, collectives = [], []
        for each in (model, stock):
            with CommDebugMode() as traffic:
                losses.append(each(**labelled(6)).loss)
                losses[-1].backward()
            collectives.append(traffic.get_total_counts())
        assert_close(*losses)
        assert_same_whole_grads(model, stock)
        assert collectives[0] <= collectives[1]


def fully_sharded(folder):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    inputs = {name: x[dist.get_rank(), None] for name, x in labelled(6).items()}
    for first in ("kernels", "shards"):
        models = twins("llama") if first == "kernels" else [stock_model("llama") for _ in range(2)]
        for model in models:
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh, reshard_after_forward=first == "shards" or None)
        nkt.use_kernels(models[0])
        outs = []
        with nkt.profile() as launches:
            for model in models:
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                for _ in range(2):
                    optimizer.zero_grad()
                    out = model(**inputs)
                    out.loss.backward()
                    optimizer.step()
                outs.append(out)
        assert launched(launches)["gated_mlp"] == launched(launches)["linear_cross_entropy"] == 2
        assert_close(outs[0].loss, outs[1].loss)
        assert_close(outs[0].logits, outs[1].logits)
        assert_same_whole_grads(*models)


def data_parallel(folder):
    """The search for unused parameters passes all outputs through an autograd function."""
    inputs = {name: x[dist.get_rank(), None] for name, x in labelled(6).items()}
    models = twins("llama")
    for model in models:
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        out = wrapped(**inputs)
        (out.loss + out.logits.square().mean()).backward()
    assert_same_whole_grads(*models)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1])
        print(f"passed {name}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
