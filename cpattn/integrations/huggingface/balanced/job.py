"""The ranks of a job under `cp_size="auto"`: their groups, and the thread that plans the next batch."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ....distributed import exchange
from ....distributed.context import ContextParallel
from ....planning.cost.step import Layer
from ....planning.hardware.machine import MACHINES, Cluster
from ....planning.problem import Latent
from ..batch.masks import Edges
from ..batch.pieces import Pieces
from .deal import Deal, Table

_KEPT_DEALS = 4  # a batch's serves all its passes, and a reference model
_PARAMETERS_PER_SQUARED_WIDTH = 13  # of a layer, as in Llama 3. About as many serve a token in a mixture of experts.


def layer_of(config: Any, element_size: int, device: torch.device) -> Layer:
    """Only the time of a step depends on it. Where the layers differ, the last stands for all."""
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[config.num_hidden_layers - 1]
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    dim = getattr(config, "head_dim", None) or width // heads
    layer = Layer(heads, kv_heads, dim, _PARAMETERS_PER_SQUARED_WIDTH * width**2, element_size, device.type)
    if not getattr(config, "kv_lora_rank", None):
        return layer
    latent = Latent(config.kv_lora_rank, config.qk_rope_head_dim)
    dim = config.qk_nope_head_dim + latent.rotary_dim
    return replace(layer, kv_heads=1, dim=dim, v_dim=config.v_head_dim, latent=latent)


class Job:
    """What lasts from step to step.

    Attributes:
        cp: Over all ranks.
        limit: The most tokens that a rank may hold in a pass.
        edges: Those of the layers that have run.
    """

    def __init__(self, cp: ContextParallel, layer: Layer, limit: int | None, in_pairs: bool) -> None:
        self.cp = cp
        self.limit = limit
        self.edges: set[Edges] = set()
        self._layer = layer
        self._in_pairs = in_pairs
        self._groups = {1: cp}
        self._deals: dict[tuple[bytes, bool], Future[Deal]] = {}
        self._planner = ThreadPoolExecutor(1, thread_name_prefix="cpattn-planner")

    def group(self, groups: int) -> ContextParallel:
        """This rank's, of so many. All ranks must call it."""
        if groups not in self._groups:
            mesh = dist.init_device_mesh(self._layer.device_type, (groups, self.cp.size // groups))
            self._groups[groups] = ContextParallel(mesh.get_group(1), self.cp.strategy)
        return self._groups[groups]

    def _cluster(self, device: torch.device) -> Cluster:
        return exchange.cluster_of(self.cp, device) or Cluster((0,), MACHINES["cpu"])

    def _table(self, batches: Sequence[Pieces]) -> Table:
        return Table.of(batches, self._in_pairs, self.limit and self.limit * self.cp.size)

    def _key(self, table: Table, is_causal: bool) -> tuple[bytes, bool]:
        return b"".join(each.tobytes() for each in table), is_causal

    def _keep(self, key: tuple[bytes, bool], deal: Future[Deal]) -> None:
        self._deals[key] = deal
        if len(self._deals) > _KEPT_DEALS:
            del self._deals[next(iter(self._deals))]

    def deal(self, batches: Sequence[Pieces], is_causal: bool, device: torch.device) -> Deal:
        table = self._table(batches)
        key = self._key(table, is_causal)
        if key not in self._deals:
            deal: Future[Deal] = Future()
            deal.set_result(Deal(table, self._layer, self._cluster(device), self.limit, is_causal, self._in_pairs))
            self._keep(key, deal)
            if deal.result().passes > 1:
                self._planner.submit(self._plan_attention, deal.result(), first_pass=1)
        return self._deals[key].result()

    def deal_ahead(self, batches: Sequence[Pieces], is_causal: bool, device: torch.device) -> None:
        """An error waits for the call that has these batches."""
        table, cluster = self._table(batches), self._cluster(device)

        def plan() -> Deal:
            deal = Deal(table, self._layer, cluster, self.limit, is_causal, self._in_pairs)
            self._plan_attention(deal, first_pass=0)
            return deal

        if (key := self._key(table, is_causal)) not in self._deals:
            self._keep(key, self._planner.submit(plan))

    def _plan_attention(self, deal: Deal, first_pass: int) -> None:
        cp, layer = self._groups.get(deal.groups), self._layer
        if cp is None or layer.heads % layer.kv_heads:
            return
        dtype = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}[layer.element_size]
        sizes: dict[str, Any] = {"heads": layer.heads, "dim": layer.dim, "v_dim": layer.v_dim}
        sizes |= {"kv_heads": layer.kv_heads} if layer.latent is None else {"latent_dims": layer.latent}
        for number in range(first_pass, deal.passes):
            rows, _ = deal.of_pass(number)
            _, joined, layout = rows[self.cp.rank // cp.size]
            sharding = cp.sharding(layout.seq_len, layout=layout)
            deal.shardings.append(sharding)
            for edges in self.edges.copy() or {deal.edges}:
                cp.plan_ahead(sharding, joined.documents(edges), dtype=dtype, device=layer.device_type, **sizes)
