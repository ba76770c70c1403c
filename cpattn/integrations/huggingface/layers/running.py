"""What both routes do so that a model's layers act on a shard as they would on the whole sequence."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ....utils.torch_state import untraced
from .. import quirks
from ..batch.shard import Shard, running
from ..wrapping import Forward
from . import latent, noise


def wrap_layers(model: nn.Module) -> None:
    quirks.wrap_layers(model)
    latent.wrap_layers(model)


class RunsLayers(Forward):
    _with_layerdrop: list[Any] | None = None  # until the layers are prepared, which an unpickled model may still need

    @untraced
    def prepare_layers(self) -> None:
        if self._with_layerdrop is None:
            wrap_layers(self.module)
            self._with_layerdrop = [module for module in self.module.modules() if hasattr(module, "layerdrop")]

    @contextmanager
    def running_on(self, shard: Shard, position_ids: Tensor) -> Iterator[None]:
        shard.position_ids, device = position_ids, position_ids.device
        with running(shard), noise.as_in_one_process(self.module, self._with_layerdrop or [], shard, device):
            yield
