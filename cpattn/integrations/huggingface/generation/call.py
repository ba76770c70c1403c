"""`huggingface.generate`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ....distributed import exchange
from ....distributed.agreement import DisagreementError
from ....distributed.context import ContextParallel
from ....utils import checks
from ....utils.torch_state import map_tensors
from .. import patches, quirks
from ..batch.shard import is_suspended
from ..batch.structure import tokens_in
from ..layers import attention, noise, recurrent
from ..parallelized import prompts
from ..parallelized.model import is_parallelized, setup_of
from ..wrapping import pretrained_in, replaced
from .steps import Steps

_REFUSED = {
    "the cache is cpattn's own": "cache past_key_values cache_params cache_config",
    "it adds one token at a time": "assistant_model assistant_early_exit prompt_lookup_num_tokens use_mtp",
    "it runs transformers' own sampling and beam search": "custom_generate penalty_alpha dola_layers token_healing",
    "it splits the prefill over the ranks": "prefill_chunk_size",
    "it gathers only the last token's results": "output_attentions output_hidden_states logits_to_keep",
    "the ranks' clocks differ": "max_time",
    "it lays the rows end to end": "adapter_names",
}


def reasons_to_refuse(model: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
    """`model` is the transformers model itself. Of the places that have a setting, `generate` takes the first."""
    configs = keywords.get("generation_config"), model.generation_config

    def setting(name: str) -> Any:
        values = keywords.get(name), *(getattr(each, name, None) for each in configs)
        return values[0] if name in keywords else next((x for x in values if x is not None), None)

    setup = setup_of(model)
    if setup.has_indexers or setup.needs_rows:
        yield f"cannot shard the cache of {type(model).__name__}, whose layers choose or weigh their keys"
    if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
        yield "takes no model with PEFT's prompt learning"
    for reason, names in _REFUSED.items():
        yield from (f"takes no {name}, since {reason}" for name in names.split() if setting(name) not in (None, False))
    if setting("cache_implementation") not in (None, "dynamic", "hybrid"):  # transformers drops the last
        yield "takes no cache_implementation, since the cache is cpattn's own"
    if keywords.get("use_cache", getattr(configs[0], "use_cache", None)) is False:
        yield "takes no use_cache=False, since it shards the cache"


def _with_cache(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A model that is set up for training may have none by default."""
    if keywords.get("generation_config") is None:
        return {**keywords, "use_cache": True}
    config = deepcopy(keywords["generation_config"])
    config.use_cache = True
    return {**keywords, "generation_config": config}


def _check_settings_agree(cp: ContextParallel, keywords: Mapping[str, Any], device: torch.device) -> None:
    def is_plain(x: Any) -> bool:
        return all(map(is_plain, x)) if isinstance(x, list | tuple) else isinstance(x, int | float | str)

    given = {**vars(keywords.get("generation_config") or SimpleNamespace()), **keywords}
    own = {name: repr(x) for name, x in given.items() if is_plain(x) and x not in ([], ())}
    shared = exchange.share(cp, "their settings", own, device)
    for name in sorted(set().union(*shared)):
        if len({each.get(name) for each in shared}) > 1:
            raise DisagreementError(f"the ranks pass different values of {name} to generate; pass the same on all")


def _without_cache(results: Any) -> Any:
    return results if isinstance(results, Tensor) else replaced(results, cache=None)


def unsharded(own_generate: Callable[..., Any], cp: ContextParallel, keywords: Mapping[str, Any]) -> Any:
    """Every rank generates all rows, and gets the results of rank 0."""
    device = tokens_in(keywords).device
    with noise.draws_of_first_rank(cp, device):
        results = map_tensors(Tensor, Tensor.cpu, _without_cache(own_generate(**keywords)))
    return map_tensors(Tensor, lambda x: x.to(device), exchange.of_first_rank(cp, "their tokens", results, device))


def sharded(model: Any, own_generate: Callable[..., Any], cp: ContextParallel, keywords: Mapping[str, Any]) -> Any:
    """For a call without `reasons_to_refuse`. `own_generate` is that of `model`, or of a wrapper around it."""
    tokens, keywords = tokens_in(keywords), _with_cache(keywords)
    if tokens.shape[:2].numel() < cp.size:
        return unsharded(own_generate, cp, keywords)
    _check_settings_agree(cp, keywords, tokens.device)
    inputs = {name: x for name, x in keywords.items() if isinstance(x, Tensor | Mapping)}
    with (
        Steps(model, cp, prompts.beyond_tokens(model, inputs)),
        noise.draws_of_first_rank(cp, tokens.device),
        patches.standing_in(setup_of(model).recurrent_files, recurrent.STAND_INS),
    ):
        results = _without_cache(own_generate(**keywords))

    sequences = results if isinstance(results, Tensor) else results.sequences
    checksum = zlib.crc32(sequences.cpu().numpy().tobytes())
    if len(set(exchange.share(cp, "their tokens", checksum, tokens.device))) > 1:
        raise DisagreementError(
            "the ranks have chosen different tokens; give all the same logits processors, "
            "and let those draw only from torch's generator"
        )
    return results


@torch.no_grad()
def generate(model: nn.Module, input_ids: Tensor | None = None, **keywords: Any) -> Any:
    """`model.generate`, with the prefill and the cache split over the ranks. All must call it with the same batch.

    Every rank gets the same tokens. They are sampled with rank 0's random state. Rows with the same prompt, such as
    those of `num_return_sequences`, compute and keep it once.

    Args:
        model: A causal LM that `parallelize` has prepared, inside any wrappers such as DDP or PEFT's.
        input_ids: The prompts, `[batch, seq]`, padded on the left.
        **keywords: Those of `generate`, such as `attention_mask`, `max_new_tokens`, `generation_config` or images.

    Returns:
        What `generate` returns, but never a cache.

    Raises:
        ValueError: If the model was not prepared, the padding is not on the left, or the ranks' batches differ.
        NotImplementedError: For a model or a setting that cannot be sharded, with the reason.
    """
    inner = pretrained_in(model)
    if not is_parallelized(inner) or not attention.is_switched(setup_of(inner).backbone.config):
        raise ValueError("huggingface.generate needs a model that huggingface.parallelize has prepared")
    if not inner.can_generate():
        raise TypeError(f"huggingface.generate needs a causal language model, got {type(inner).__name__}")
    input_ids = keywords.pop("inputs", None) if input_ids is None else input_ids
    if input_ids is not None or keywords.get("inputs_embeds") is None:
        checks.instance("input_ids", input_ids, Tensor, "Pass the prompts as a tensor of [batch, seq].")
        keywords["input_ids"] = input_ids
    if tokens_in(keywords).ndim < 2:
        raise ValueError("input_ids must be [batch, seq]; add an axis with input_ids[None]")
    if (reason := next(reasons_to_refuse(inner, keywords), None)) is not None:
        raise NotImplementedError(f"huggingface.generate {reason}; model.generate runs that unsharded")
    quirks.refuse_activated_adapters(inner)
    outermost: Any = next(each for each in model.modules() if hasattr(each, "generate"))
    if is_suspended():  # as in a reward function, which one rank runs alone
        return _without_cache(outermost.generate(**_with_cache(keywords)))
    return sharded(inner, outermost.generate, setup_of(inner).cp, keywords)
