"""`parallelize`: a model that takes the whole batch, and returns whole results."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.context import ContextParallel
from ...sequence import geometry
from ...sequence.layout import NAMES
from ...sequence.mask import Mask
from ...utils import checks
from ...utils.torch_state import unguarded, untraced
from . import attention, experts, head, limits, recurrent, trl_head
from .backbone import CACHES, GathersInput, GathersKeyBias, ShardsTokens, backbone_of
from .batch import Sealed
from .shard import current_shard, is_suspended, running, suspended
from .structure import BOUNDARY_KEYS, IGNORED
from .trial import can_run_alone
from .whole import WholeCall
from .wrapping import Forward, pretrained_in, replaced

_SETUP = "_cpattn_setup"  # an attribute of the model
SCORING = "cpattn_scoring"  # the keyword by which `token_log_probs` passes targets and a temperature through wrappers


@dataclass
class _Setup:
    """What the wrappers of one model share."""

    cp: ContextParallel
    layout: str
    backbone: Any
    is_causal: bool
    recurrent_files: list[str]
    forms: dict[Any, head.Form | None] = field(default_factory=dict)


class _Unsharded(Forward):
    """For `generate`, which a rank may call alone."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with suspended():
            return self.__wrapped__(*arguments, **keywords)


class _TakesWholeBatch(Forward):
    """The outermost of these opens the call. The others pass it on."""

    def __init__(self, module: Any, setup: _Setup) -> None:
        super().__init__(module)
        self.setup = setup

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments and arguments[0] is self.module:  # accelerate's `unwrap_model` binds what it finds as a method
            arguments = arguments[1:]
        if is_suspended() or current_shard() is not None or isinstance(keywords.get("attention_mask"), Sealed):
            return self.__wrapped__(*arguments, **keywords)
        keywords = self.by_name(arguments, keywords)
        skip_logits, scoring = keywords.pop("skip_logits", None), keywords.pop(SCORING, None)
        if skip_logits and keywords.get("labels") is None:
            raise ValueError("skip_logits=True leaves only the loss, so it needs labels")
        wants_tuple = keywords.get("return_dict") is False or not self.module.config.return_dict
        if wants_tuple:
            keywords["return_dict"] = True

        call = self._open(keywords)
        if call is None:
            with suspended():
                results = self.__wrapped__(**keywords)
        elif keywords.get("fused_lm_head"):
            with running(call):
                return trl_head.run(self.module, self.__wrapped__, call, keywords)
        elif (scorer := self._scorer(call, keywords, skip_logits, scoring)) is not None:
            with running(call), scorer.standing_in():
                results = self.__wrapped__(**keywords)
            if scoring is not None:
                return {"scores": scorer.scores}
            skip_logits = True
        else:
            with running(call):
                results = self.__wrapped__(**keywords)

        if scoring is not None:
            return {"scores": _scores_of(results["logits"], *scoring)}
        if skip_logits:
            results = replaced(results, logits=None, router_logits=None)
        return results.to_tuple() if wants_tuple else results

    @untraced
    def _open(self, keywords: dict[str, Any]) -> WholeCall | None:
        """`None` for a call that runs unsharded. A `Mask` is taken out of `keywords`."""
        setup, given = self.setup, keywords.get("attention_mask")
        if setup.backbone.config._attn_implementation not in attention.NAMES:
            raise ValueError("the model's attention was changed after huggingface.parallelize; call that again")
        recurrent.stand_in(setup.recurrent_files)
        tokens = keywords.get("inputs_embeds") if keywords.get("input_ids") is None else keywords["input_ids"]
        uses_cache = keywords.get("use_cache") or any(keywords.get(name) is not None for name in CACHES)
        if tokens is not None and tokens.ndim > 1 and tokens.shape[1] >= setup.cp.size and not uses_cache:
            call = WholeCall(setup.cp, setup.layout, setup.is_causal, keywords)
            if isinstance(given, Mask):
                del keywords["attention_mask"]
            return call
        if isinstance(given, Mask):
            raise ValueError("a Mask as attention_mask needs a call without a cache, and a token for every rank")
        may_be_packed = any(keywords.get(name) is not None for name in ("position_ids", *BOUNDARY_KEYS))
        if setup.recurrent_files and may_be_packed and not uses_cache:  # unsharded, the documents would mix
            raise ValueError(f"a hybrid model needs a token for each of the {setup.cp.size} ranks; pad the batch")
        return None

    @untraced
    def _scorer(self, call: WholeCall, keywords: dict[str, Any], skip_logits: Any, scoring: Any) -> head.Scorer | None:
        """`None` for a call whose head gets gathered hidden states."""
        model = self.module
        has_loss = keywords.get("labels") is not None
        if has_loss and call.given is not None and keywords.get("shift_labels") is None and model.can_generate():
            geometry.refuse_tree(call.given, "the model shifts labels", "use huggingface.token_log_probs")
        is_wanted = scoring is not None or (has_loss and (model.training if skip_logits is None else skip_logits))
        kept = keywords.get("logits_to_keep")
        if not is_wanted or isinstance(kept, Tensor) or kept or not head.has_standard_loss(model):
            return None
        kind = id(model.get_output_embeddings()), model.get_input_embeddings().weight.shape, model.training
        if kind not in self.setup.forms:
            self.setup.forms[kind] = head.find_form(model, self.setup.backbone, self.__wrapped__)
            if self.setup.forms[kind] is None:
                warnings.warn(
                    f"{type(model).__name__} does more than project, scale and softcap before its loss, so every rank "
                    "computes the logits of the whole batch. The results are exact, but take more memory.",
                    stacklevel=2,
                )
        form = self.setup.forms[kind]
        if form is None:
            return None
        call.targets, temperature = scoring or (form.targets(keywords), 1.0)
        if scoring is not None:
            keywords["labels"] = call.targets  # so that the model calls its loss function
        call.sums_router_logits = experts.take_over([each.__module__ for each in type(model).__mro__])
        call.scorer = head.Scorer(model, call, form, temperature)
        return call.scorer


def _scores_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    labels = targets.reshape(*targets.shape[:2], -1).to(logits.device)
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    return scaled.log_softmax(2).gather(2, labels.clamp(min=0)).where(labels != IGNORED, 0).view(targets.shape)


def _wrap(model: Any, setup: _Setup) -> None:
    backbone = setup.backbone
    recurrent.stand_in(setup.recurrent_files)
    shards = ShardsTokens(backbone, is_hybrid=bool(setup.recurrent_files))
    wrappers: list[Forward] = [shards]
    if isinstance(getattr(backbone, "pooler", None), nn.Module):
        wrappers.append(GathersInput(backbone.pooler))
    biased = [module for module in backbone.modules() if hasattr(module, "prepare_dynamic_mask")]
    wrappers += [GathersKeyBias(module, "prepare_dynamic_mask") for module in biased]
    try:
        with attention.switching(model, backbone):
            if can_run_alone(backbone):
                shards.try_once()
    except BaseException:
        for wrapper in wrappers:
            wrapper.remove()
        raise
    if model.can_generate():
        _Unsharded(model, "generate")
    vars(model)[_SETUP] = setup


def parallelize(model: nn.Module, cp: ContextParallel, *, layout: str = "auto") -> None:
    """Make a model of transformers split each sequence over the ranks of `cp`, in place.

    Every rank passes the same whole batch, as to the unsharded model, and gets its results. Averaged over the ranks,
    as DDP and FSDP2 do, the gradients are those of the unsharded model.

    In training, a causal LM's standard loss never builds the logits, so they are `None`. The model takes the keyword
    `skip_logits` to ask for them (`False`), or to skip them in evaluation too (`True`). `generate`, and any call with
    a cache, runs unsharded.

    Args:
        model: A `PreTrainedModel`, or a wrapper around one, such as PEFT's.
        cp: The ranks that share each batch.
        layout: The name of a layout, as in `ContextParallel.sharding`.

    Raises:
        ValueError: If the model would come out wrong, with the reason. For a model that is sharded or on `meta`,
            that may wait for the first call.
    """
    inner = pretrained_in(model)
    checks.instance("cp", cp, ContextParallel)
    checks.one_of("layout", layout, NAMES)
    setup = vars(inner).get(_SETUP)
    if setup is None:
        backbone = backbone_of(inner)
        files = recurrent.files_with_recurrences(backbone)
        reason = next((each for part in (inner, backbone) for each in limits.reasons(part, bool(files))), None)
        if reason is not None:
            raise limits.refusal(inner, reason)
        is_causal = any(getattr(module, "is_causal", False) for module in backbone.modules())
        setup = _Setup(cp, layout, backbone, is_causal or bool(files), files)
        _wrap(inner, setup)
    else:
        with attention.switching(inner, setup.backbone):
            setup.cp, setup.layout = cp, layout
    for module in {inner, inner.base_model, setup.backbone}:
        if not isinstance(module.forward, _TakesWholeBatch):  # TRL may have put its own in front since
            _TakesWholeBatch(module, setup)


def is_parallelized(model: Any) -> bool:
    return _SETUP in vars(model)
