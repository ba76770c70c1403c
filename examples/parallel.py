"""Laying the model over a mesh of data-, context- and tensor-parallel ranks."""

from __future__ import annotations

import sys
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from model import Llama, Shape


class Meshes(NamedTuple):
    dp: DeviceMesh
    cp: DeviceMesh
    tp: DeviceMesh
    fsdp: DeviceMesh  # dp and cp as one: ranks that share a sequence average gradients as replicas do


def make_meshes(device: torch.device, cp_size: int | None, tp_size: int, timeout: int) -> Meshes:
    ranks = dist.get_world_size()
    cp_size = cp_size or max(ranks // tp_size, 1)
    if ranks % (cp_size * tp_size):
        sys.exit(f"--cp-size {cp_size} times --tp-size {tp_size} must divide the {ranks} ranks")
    dp_size = ranks // cp_size // tp_size
    tokens = init_device_mesh(device.type, (dp_size, cp_size, tp_size), mesh_dim_names=("dp", "cp", "tp"))
    weights = init_device_mesh(device.type, (ranks // tp_size, tp_size), mesh_dim_names=("fsdp", "tp"))
    meshes = Meshes(tokens["dp"], tokens["cp"], weights["tp"], weights["fsdp"])
    for mesh in meshes:
        mesh.get_group().set_timeout(timedelta(seconds=timeout))  # they do not inherit the default group's
    return meshes


def build_model(shape: Shape, meshes: Meshes, device: torch.device, recompute: str | None) -> Llama:
    """The sharded model. Its weights come from the global generator, and are the same under any split."""
    with torch.device("meta"):
        model = Llama(shape)
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    keep_attention = partial(create_selective_checkpoint_contexts, [torch.ops.cpattn.attention.default])
    for layer in model.layers:
        if meshes.tp.size() > 1:
            parallelize_module(layer, meshes.tp, {**plan, "out": RowwiseParallel(), "down": RowwiseParallel()})
        if recompute:
            contexts = keep_attention if recompute == "selective" else noop_context_fn
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
        fully_shard(layer, mesh=meshes.fsdp)
    fully_shard(model, mesh=meshes.fsdp)
    weight: Any
    for weight in model.to_empty(device=device).parameters():
        whole = torch.ones(weight.shape, device=device)
        if weight.ndim == 2:
            whole.normal_(std=0.02)
        weight.detach().copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
    return model


def weight_groups(model: Llama) -> list[dict[str, Any]]:
    """The weights by their mesh, since one operation cannot span tensor-parallel weights and others."""
    groups: dict[DeviceMesh, list[Any]] = {}
    weight: Any
    for weight in model.parameters():
        groups.setdefault(weight.device_mesh, []).append(weight)
    return [{"params": weights} for weights in groups.values()]


def clip_gradients(groups: list[dict[str, Any]], largest_norm: float) -> None:
    norms: list[Any] = [torch.nn.utils.get_total_norm([weight.grad for weight in each["params"]]) for each in groups]
    norm = torch.stack([each.full_tensor() for each in norms]).norm()
    for each in groups:
        torch.nn.utils.clip_grads_with_norm_(each["params"], largest_norm, norm)
