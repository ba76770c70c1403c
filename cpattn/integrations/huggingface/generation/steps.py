"""The model's calls within `generate`: one for the prompts, and then one for each new token."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from cpattn_kernels.indexing.ranges import ints
from cpattn_kernels.runtime.uploads import upload

from ....distributed.context import ContextParallel
from ....sequence.layout import of_runs
from ....utils.torch_state import untraced
from .. import quirks
from ..batch.shard import running
from ..batch.structure import IGNORED, tokens_in
from ..checks.keywords import meant_for_others
from ..parallelized import prompts
from ..parallelized.model import setup_of
from ..wrapping import Forward, replaced
from .shards import PromptCall, TokenShard


class ShardedCache(Cache):
    """What `generate` hands from one call to the next."""

    def __init__(self, shard: TokenShard) -> None:
        super().__init__(layers=[])
        self.shard = shard

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.shard.column + 1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for kept in dict.fromkeys(self.shard.kept_by_layers):
            kept.reorder(beam_idx)

    def bytes_held(self) -> int:
        return sum(x.nbytes for kept in dict.fromkeys(self.shard.kept_by_layers) for x in kept.tensors)


class Steps(Forward):
    """It stands in front of the model's `forward`. `digests` are the `prompts.beyond_tokens` of the caller's rows."""

    def __init__(self, module: Any, cp: ContextParallel, digests: list[bytes] | None) -> None:
        super().__init__(module)
        self._cp, self._digests = cp, digests
        self._setup = setup_of(module)
        self.cache: ShardedCache | None = None

    @untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords = self.by_name(arguments, keywords)
        given, width = keywords.get("cache"), tokens_in(keywords).shape[1]
        # Phi drops its cache and starts again, where its RoPE changes.
        starts = self.cache is None or (given is None and width == self.cache.get_seq_length() + 1)
        if not starts and given is not self.cache:  # a call of a logits processor, as for guidance
            return self.__wrapped__(**keywords)

        keywords = {name: x for name, x in keywords.items() if name != "cache"} | {"use_cache": False}
        if getattr(self._setup.backbone.config, "output_router_logits", False):
            keywords["output_router_logits"] = False
        results = self._prefill(given, keywords) if starts else self._decode(keywords)
        return replaced(results, logits=self._of_first_rank(results.logits), cache=self.cache)

    def _of_first_rank(self, logits: Tensor) -> Tensor:
        """A GPU's sums may round otherwise on each rank, which could then choose other tokens."""
        cp = self._cp
        sharding = cp.sharding(len(logits), layout=of_runs(ints(len(logits)), ints(0), cp.size))
        return sharding.unshard(logits[:0] if cp.rank else logits, 0)

    def _prefill(self, given: Any, keywords: dict[str, Any]) -> Any:
        if given is not None and (type(given) is not DynamicCache or given.offloading):
            raise NotImplementedError(
                f"huggingface.generate keeps a cache of its own, and no {type(given).__name__}; "
                "set cache_implementation to None, in the model's generation_config too"
            )
        self.cache = None
        setup, tokens = self._setup, tokens_in(keywords)
        if keywords.get("attention_mask") is None:
            keywords["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.int64, device=tokens.device)
        call = PromptCall(self._cp, setup.layout, setup.is_causal, keywords, tokens.device)
        call.for_others = meant_for_others(self.module, keywords)
        call.recurrent_files, call.carries_padding = setup.recurrent_files, setup.carries_padding
        call.targets = torch.full(tokens.shape[:2], IGNORED, device="cpu")
        call.targets[:, -1], call.last_columns = 0, 1
        if self._digests is not None and setup.is_causal:
            copies = len(tokens) // len(self._digests)  # samples or beams
            call.prompts = prompts.of_call(self.module, keywords, [x for x in self._digests for _ in range(copies)])
        with running(call):
            results = self.__wrapped__(**keywords)
        own = DynamicCache(config=self.module.config)
        only_slides = bool(own.layers) and all(own.is_sliding)
        self.cache = ShardedCache(TokenShard(call.shard, own.get_max_length() if only_slides else None))
        return results

    def _positions(self, shard: TokenShard, device: torch.device) -> Tensor:
        """For a model to which `generate` gives none."""
        numbering = self._setup.backbone_wrapper().numbering
        if numbering not in (quirks.by_place, quirks.by_real_tokens):
            raise NotImplementedError(
                "the model numbers new tokens in a way that cpattn does not know; use model.generate"
            )
        before = shard.first_real if numbering is quirks.by_real_tokens else np.zeros_like(shard.first_real)
        return upload(shard.column - before[:, None], device)

    def _decode(self, keywords: dict[str, Any]) -> Any:
        assert self.cache is not None
        shard, tokens = self.cache.shard, tokens_in(keywords)
        if tokens.shape[1] != 1:
            raise NotImplementedError("huggingface.generate adds one token at a time; use model.generate")
        shard.advance()
        if keywords.get("position_ids") is None:
            keywords["position_ids"] = self._positions(shard, tokens.device)
        shard.position_ids = keywords["position_ids"]
        keywords["attention_mask"] = torch.ones(len(tokens), 1, dtype=torch.int64, device=tokens.device)
        with running(shard):
            return self.__wrapped__(**keywords)
