"""One rank's share of training a small model under FSDP2, after `fuse` and under the compile backend."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from tiny_models import Backend, OpCalls, error, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples.huggingface import fuse


def check(steps, mesh):
    torch.manual_seed(0)
    original = tiny("Qwen3ForCausalLM", use_cache=False).to(mesh.device_type)
    model, backend = copy.deepcopy(original), Backend()
    for step in steps.split(", "):
        if step == "fuse":
            fuse(model)
        elif step == "compile":
            for layer in model.model.layers:
                layer.compile(backend=backend)
        else:
            linears = [layer.mlp.up_proj for layer in model.model.layers] if step == "shard finely" else []
            for part in (*linears, *model.model.layers, model):
                fully_shard(part, mesh=mesh)
    tokens = torch.randint(50, (mesh.size(), 2, 9), device=mesh.device_type)
    original(tokens.flatten(0, 1), labels=tokens.flatten(0, 1)).loss.backward()
    with OpCalls() if "fuse" in steps else torch.enable_grad() as calls:
        model(tokens[dist.get_rank()], labels=tokens[dist.get_rank()]).loss.backward()
    if "fuse" in steps:
        assert (calls.names["rms_norm_rope"], calls.names["rms_norm_mlp"]) == (
            4,
            0 if "finely" in steps else 2,
        )
    else:
        assert backend.fused["MLP block"], backend.fused
    for got, want in zip(model.parameters(), original.parameters(), strict=True):
        assert error(got.grad.full_tensor(), want.grad) < 1e-4, steps


if __name__ == "__main__":
    if (device := sys.argv[1]) == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    for steps in ("fuse, shard", "shard, fuse", "fuse, shard finely", "compile, shard"):
        check(steps, init_device_mesh(device, (dist.get_world_size(),)))
    print("checked")
    dist.destroy_process_group()
