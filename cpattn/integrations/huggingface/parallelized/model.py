"""`parallelize`: a model that takes the whole batch, and returns whole results."""

from __future__ import annotations

import inspect
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ....distributed.context import ContextParallel
from ....sequence import geometry
from ....sequence.layout import NAMES
from ....sequence.mask import Mask
from ....utils import checks
from ....utils.torch_state import is_managed_by_fsdp, unguarded, untraced
from .. import internals, quirks, zero
from ..balanced.passes import current_passes
from ..batch.shard import current_shard, is_suspended, running, suspended
from ..batch.structure import BOUNDARY_KEYS, IGNORED, tokens_in
from ..batch.whole import WholeCall
from ..checks import limits
from ..checks.keywords import SHARES, meant_for_others
from ..checks.trial import can_run_alone
from ..enabled.batch import Sealed
from ..layers import attention, noise, recurrent, towers
from ..layers.indexed import modules as indexed
from ..losses import experts, head, linear, trl_head
from ..wrapping import Forward, pretrained_in, replaced
from . import again, prompts
from .backbone import CACHES, ShardsTokens, backbone_of

_SETUP = "_cpattn_setup"  # an attribute of the model
SCORING = "cpattn_scoring"  # the keyword by which `token_log_probs` passes its `head.Scoring` through wrappers

LAST_COLUMNS = "cpattn_last_columns"  # the keyword by which a caller of the base model asks for only so many


@dataclass
class _Setup:
    """What the wrappers of one model share."""

    cp: ContextParallel
    layout: str
    backbone: Any
    is_causal: bool
    recurrent_files: list[str]
    has_own_batches: bool = False  # under `cp_size="auto"`
    shares_prompts: bool = False  # in the calls of TRL's trainers
    uses_padding: bool = False  # whether the head has used the results of padding that predicts no label
    is_read_later: bool = False  # whether deferred results have been read after a call
    has_warned: bool = False
    alone: ContextParallel | None = None  # of this rank only, where other groups must run the same modules as its own

    @cached_property
    def needs_rows(self) -> bool:
        return quirks.needs_rows(self.backbone)

    @cached_property
    def counts_padding(self) -> bool:
        return indexed.counts_padding(self.backbone)

    def backbone_wrapper(self) -> ShardsTokens:
        return inspect.unwrap(self.backbone.forward, stop=lambda each: isinstance(each, ShardsTokens))

    def carries_padding(self) -> bool:
        """It is asked anew, since an adapter may have been added."""
        return bool(self.recurrent_files) and recurrent.has_biases(self.backbone)

    @cached_property
    def has_indexers(self) -> bool:
        return bool(indexed.files_with_indexers(self.backbone))

    @property
    def takes_trees(self) -> bool:
        return self.is_causal and not (self.has_indexers or self.needs_rows or self.uses_padding)

    @property
    def mixes_documents(self) -> bool:
        """Whether it may do so in an unsharded call."""
        return bool(self.recurrent_files) or self.has_indexers


def _misses_padding(call: WholeCall) -> bool:
    has_missed = call.shard is not None and call.shard.misses_padding
    return has_missed or any(x.source.misses_padding for x in call.deferred)


class _Unsharded(Forward):
    """For `generate`, which a rank may call alone."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords.pop(SHARES, None)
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
        keywords.pop(SHARES, None)
        is_passed_on = is_suspended() and SCORING not in keywords and "skip_logits" not in keywords
        if is_passed_on or current_shard() is not None or isinstance(keywords.get("attention_mask"), Sealed):
            return self.__wrapped__(*arguments, **keywords)
        if (passes := current_passes()) is not None and passes.answers:
            return passes.answers.pop(0)
        keywords = self.by_name(arguments, keywords)
        skip_logits, scoring = keywords.pop("skip_logits", None), keywords.pop(SCORING, None)
        finds_call = keywords.pop(again.KEYWORD, None)
        if skip_logits and keywords.get("labels") is None:
            raise ValueError("skip_logits=True leaves only the loss, so it needs labels")
        wants_tuple = keywords.get("return_dict") is False or not self.module.config.return_dict
        if wants_tuple:
            keywords["return_dict"] = True

        if finds_call is not None:
            finds_call(self._run_with_padding(keywords))
            return None

        results, call = self._run(dict(keywords), skip_logits, scoring)
        if call is not None and _misses_padding(call):
            self._refuse_lone_second_call()
            self.setup.uses_padding = True
            if call.passes is not None:
                call.passes.forget_call()
            results, call = self._run(dict(keywords), skip_logits, scoring)
        if call is not None:
            self._close(call, results, keywords)
        if scoring is not None or keywords.get(internals.FUSED_HEAD):
            return results
        if skip_logits:
            results = replaced(results, logits=None, router_logits=None)
        return results.to_tuple() if wants_tuple else results

    def _refuse_lone_second_call(self) -> None:
        if self.setup.alone is not None and zero.is_partitioned(self.module):
            raise NotImplementedError(
                f"{type(self.module).__name__} or a hook on it reads the results of padding, so a group whose batch "
                "has some must run again, and under ZeRO-3 the other groups would not; use stage 2, or "
                'cp_size="auto"'
            )

    @unguarded
    def _run(self, keywords: dict[str, Any], skip_logits: Any, scoring: Any) -> tuple[Any, WholeCall | None]:
        last_columns = keywords.pop(LAST_COLUMNS, 0)
        call = self._open(keywords)
        if call is not None and last_columns:
            self._ask_for_last(call, keywords, last_columns)
            with running(call):
                return self.__wrapped__(**keywords), call
        if call is not None:
            if scoring is not None and scoring.measure is not None:
                call.inputs.append(torch.tensor([hash(scoring.measure)], device="cpu"))  # the ranks' must agree
            is_for_trainer = bool(skip_logits) and call.passes is not None
            call.returns_only_scores = is_for_trainer or scoring is not None or bool(keywords.get(internals.FUSED_HEAD))
        if call is not None and keywords.get(internals.FUSED_HEAD):
            self._find_prompts(call, keywords)
            with running(call):
                return trl_head.run(self.module, self.__wrapped__, call, keywords), call
        with ExitStack() as stack:
            stack.enter_context(suspended() if call is None else running(call))
            is_scored = call is not None and self._defers(call, keywords, skip_logits, scoring)
            if call is not None and call.results == "deferred":
                stack.enter_context(linear.standing_in(self.module))
            if is_scored:
                stack.enter_context(experts.standing_in([each.__module__ for each in type(self.module).__mro__]))
                if scoring is None:
                    stack.enter_context(head.standing_in(self.module))
            results = self.__wrapped__(**keywords)
        if scoring is not None:
            results = {"scores": head.scores(results["logits"], scoring, call, keywords)}
        if call is not None and is_scored:
            self._note_if_gathered(call)
        return results, call

    @untraced
    def _find_prompts(self, call: WholeCall, keywords: dict[str, Any]) -> None:
        if self.setup.shares_prompts and self.setup.takes_trees and call.may_drop_padding:
            call.prompts = prompts.of_call(self.module, keywords, prompts.beyond_tokens(self.module, keywords))

    @untraced
    def _ask_for_last(self, call: WholeCall, keywords: dict[str, Any], columns: int) -> None:
        call.last_columns, call.returns_only_scores = columns, True
        if call.may_drop_padding:
            real = keywords["attention_mask"]
            call.targets = torch.full_like(real, IGNORED, dtype=torch.int64)
            call.targets[:, -columns:].masked_fill_(real[:, -columns:] != 0, 0)
            self._find_prompts(call, keywords)

    @unguarded
    def _run_with_padding(self, keywords: dict[str, Any]) -> WholeCall:
        """For the backbone's deferred results alone."""
        call = self._open(keywords)
        assert call is not None
        self._defer(call)
        with running(call), linear.standing_in(self.module):
            self.__wrapped__(**keywords | {"labels": None})
        return call

    @untraced
    def _open(self, keywords: dict[str, Any]) -> WholeCall | None:
        """`None` for a call that runs unsharded. A `Mask` is taken out of `keywords`."""
        setup, given = self.setup, keywords.get("attention_mask")
        if not attention.is_switched(setup.backbone.config):
            raise ValueError("the model's attention was changed after huggingface.parallelize; call that again")
        if is_suspended() and not isinstance(given, Mask):
            return None
        if is_suspended():
            raise ValueError(
                "here one rank runs the model alone, which takes no Mask or PrefixTree; pass separate rows"
            )
        tokens = tokens_in(keywords)
        uses_cache = keywords.get("use_cache") or any(keywords.get(name) is not None for name in CACHES)
        passes = current_passes() if setup.has_own_batches else None
        if setup.has_own_batches and passes is None:  # outside the trainer's steps, as under data parallelism
            return None
        has_adapters_by_row = quirks.has_adapters_by_row(self.module)
        if passes is not None and (isinstance(given, Mask) or has_adapters_by_row):
            raise NotImplementedError(
                'cp_size="auto" takes no Mask as attention_mask, and no adapters by row; give cp_size a number'
            )
        length = tokens.shape[1] if tokens is not None and tokens.ndim > 1 else 0
        least_tokens = setup.cp.size if passes is None else 1
        cp = setup.cp if length >= least_tokens else setup.alone
        if cp is not None and length and not uses_cache:
            if setup.cp.size > 1 or passes is not None:
                quirks.refuse_activated_adapters(self.module)
            call = WholeCall(cp, setup.layout, setup.is_causal, keywords, tokens.device)
            call.passes, call.draws = passes, noise.state_of_draws(tokens.device)
            call.may_drop_padding = not has_adapters_by_row and self._may_drop(keywords)
            call.for_others = meant_for_others(self.module, keywords)
            call.recurrent_files, call.counts_padding = setup.recurrent_files, setup.counts_padding
            call.carries_padding = setup.carries_padding
            if isinstance(given, Mask):
                del keywords["attention_mask"]
            return call
        if passes is not None and uses_cache and torch.is_grad_enabled():
            reason = "a call with a cache, as under PEFT's prefix tuning, runs its whole batch on its own rank"
            if passes.may_split:
                raise NotImplementedError(f"{reason}, so it cannot keep max_tokens_per_rank; drop one of the two")
            warnings.warn(f'{reason}, so cp_size="auto" does not balance it.', stacklevel=2)
        if isinstance(given, Mask):
            raise ValueError("a PrefixTree, or a Mask as attention_mask, needs a token for every rank, and no cache")
        may_be_packed = any(keywords.get(name) is not None for name in ("position_ids", *BOUNDARY_KEYS))
        if setup.mixes_documents and may_be_packed and not uses_cache:
            raise ValueError(
                f"a hybrid or sparse model needs a token for each of the {setup.cp.size} ranks; pad the batch"
            )
        return None

    def _may_drop(self, keywords: dict[str, Any]) -> bool:
        """Whether padding that predicts nothing can be left out of the backbone."""
        configs = self.module.config, self.setup.backbone.config
        returns_states = keywords.get("output_hidden_states") or any(each.output_hidden_states for each in configs)
        if returns_states or self.setup.uses_padding or self.setup.needs_rows:
            return False
        padding = keywords.get("attention_mask")
        return padding is None or getattr(padding, "ndim", 0) == 2

    @untraced
    def _defers(self, call: WholeCall, keywords: dict[str, Any], skip_logits: Any, scoring: Any) -> bool:
        """Settle what the head gets, and which padding is dropped. The result is whether each rank scores its own."""
        model, labels, shifted = self.module, keywords.get("labels"), keywords.get("shift_labels")
        if labels is not None and call.given is not None and shifted is None and model.can_generate():
            geometry.refuse_tree(call.given, "the model shifts labels", "use huggingface.token_log_probs")
        is_wanted = labels is not None and (model.training if skip_logits is None else skip_logits)
        kept = keywords.get("logits_to_keep")
        has_standard_loss = is_wanted and not isinstance(kept, Tensor) and not kept and head.has_standard_loss(model)
        is_scored = scoring is not None or bool(has_standard_loss)
        may_be_split = call.passes is not None and call.passes.may_split
        # Logits that are read after all need a second call for their padding.
        can_run_again = torch.is_grad_enabled() and not self.setup.is_read_later and not may_be_split
        can_run_again &= self.setup.alone is None and not zero.is_partitioned(model)
        picks_last_token = isinstance(model, internals.classifier_of_last_token) and skip_logits is not False

        if call.may_drop_padding:
            if scoring is not None:
                call.targets = scoring.targets
            elif is_scored and (skip_logits or can_run_again):
                call.targets = head.next_labels(keywords["labels"]) if shifted is None else shifted
            elif picks_last_token:
                call.targets = torch.full(tokens_in(keywords).shape[:2], IGNORED, device="cpu")
        if is_scored or call.targets is not None or (may_be_split and torch.is_grad_enabled()):
            self._defer(call)
        return is_scored

    def _defer(self, call: WholeCall) -> None:
        holders = filter(None, (self.module, self.module.get_output_embeddings()))
        call.results = "deferred"
        call.copies_weights = any(map(is_managed_by_fsdp, holders)) or zero.is_partitioned(self.module)

    @untraced
    def _close(self, call: WholeCall, results: Any, keywords: dict[str, Any]) -> None:
        if call.passes is not None:
            call.passes.close_call(call.inputs, results)
        if call.deferred and call.shard.placement.drops_padding:
            again.offer(self.module, self.setup, call, keywords)

    @untraced
    def _note_if_gathered(self, call: WholeCall) -> None:
        if call.hidden_states is not None and not call.hidden_states.was_gathered:
            return
        if not self.setup.has_warned:
            self.setup.has_warned = True
            warnings.warn(
                f"{type(self.module).__name__} or a hook on it needs all tokens at once after the backbone, so every "
                "rank computes the logits of the whole batch. The results are exact, but take more memory.",
                stacklevel=2,
            )


def _wrap(model: Any, setup: _Setup) -> None:
    backbone = setup.backbone
    shards = ShardsTokens(backbone)
    wrappers = [shards, *quirks.wrap_gathering_modules(backbone), *indexed.wrap_layers(backbone)]
    try:
        with attention.switching(model, backbone):
            if can_run_alone(backbone):
                shards.try_once(setup.recurrent_files)
    except BaseException:
        for wrapper in wrappers:
            wrapper.remove()
        raise
    towers.wrap(model)
    if model.can_generate():
        _Unsharded(model, "generate")
    vars(model)[_SETUP] = setup


def parallelize(model: nn.Module, cp: ContextParallel, *, layout: str = "auto") -> None:
    """Make a model of transformers split each sequence over the ranks of `cp`, in place.

    Every rank passes the same whole batch, as to the unsharded model, and gets its results. Averaged over the ranks,
    as DDP and FSDP2 do, the gradients are those of the unsharded model.

    In training, a causal LM's standard loss never builds the logits. They are computed if you read them, which all
    ranks must then do. The model takes the keyword `skip_logits` to compute them at once (`False`), or to leave them
    out, in evaluation too (`True`). Padding is dropped where nothing reads its results.

    `model.generate`, and any call with a cache, runs unsharded. `huggingface.generate` shards that.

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
    internals.check_models()
    setup = vars(inner).get(_SETUP)
    if setup is None:
        backbone = backbone_of(inner)
        files = recurrent.files_with_recurrences(backbone)
        reasons = (each for part in (inner, backbone) for each in limits.reasons(part, bool(files), backbone))
        reason = next(reasons, None) or next(indexed.reasons_to_refuse(backbone), None)
        if reason is not None:
            raise limits.refusal(inner, reason)
        is_causal = any(getattr(module, "is_causal", False) for module in backbone.modules())
        setup = _Setup(cp, layout, backbone, is_causal or bool(files), files)
        _wrap(inner, setup)
    else:
        with attention.switching(inner, setup.backbone):
            setup.cp, setup.layout, setup.has_own_batches = cp, layout, False
    for module in {inner, inner.base_model, setup.backbone}:
        if not isinstance(module.forward, _TakesWholeBatch):  # TRL may have put its own in front since
            _TakesWholeBatch(module, setup)


def take_own_batches(model: nn.Module) -> None:
    """After `parallelize`. While `Passes` are open, each rank passes a batch of its own, and gets its results."""
    inner = pretrained_in(model)
    setup = vars(inner)[_SETUP]
    if setup.needs_rows:
        raise limits.refusal(inner, 'its bias follows the rows of one batch; give cp_size a number, and not "auto"')
    setup.has_own_batches = True


def share_prompts(model: nn.Module) -> None:
    """After `parallelize`. Under TRL's fused head, rows with the same prompt then compute it once."""
    setup_of(model).shares_prompts = True


def keep_in_step(model: nn.Module, alone: ContextParallel) -> None:
    """After `parallelize`. Whatever its batch, a group then runs the same modules in the same order as the others.

    A batch with fewer tokens than the group has ranks runs on `alone`, so it takes the same way as any other.
    """
    setup_of(model).alone = alone


def setup_of(model: nn.Module) -> _Setup:
    return vars(pretrained_in(model))[_SETUP]


def is_parallelized(model: Any) -> bool:
    return _SETUP in vars(model)
