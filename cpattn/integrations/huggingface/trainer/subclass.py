"""The subclass of a trainer.

With a number as `cp_size`, a group is to `Trainer` like one of tensor parallelism: its ranks get the same batch, and
each has the whole loss. With `"auto"`, the trainer runs as under data parallelism; see `balancing.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ....distributed.context import ContextParallel
from ....planning.problem import STRATEGIES
from ....utils import checks
from ....utils.torch_state import forward_pre_hooks, has_forward_hooks, hooks_of
from .. import internals, zero
from ..batch.structure import IGNORED
from ..checks.keywords import SHARES
from ..parallelized.model import keep_in_step, parallelize, share_prompts, take_own_batches
from ..wrapping import pretrained_in
from . import online, settings
from .balancing import BalancedSteps
from .dealing import Dealer, Shares
from .gathers import OncePerGroup
from .one_process import count_groups_as_processes
from .own_loss import OwnLoss

T = TypeVar("T")
_WITH_PROMPTS = ("DPOTrainer", "KTOTrainer", *online.TRAINERS)
_TRL_TRAINERS = ("SFTTrainer", "RewardTrainer", *_WITH_PROMPTS)
_LOADERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


def _without_repeats(batch: Any) -> Any:
    """A repeated sample has no labels."""
    shares = Shares.of(batch.get(SHARES)) if isinstance(batch, Mapping) else None
    if shares is None or shares.own:
        return batch
    return {name: torch.full_like(x, IGNORED) if name in ("labels", "shift_labels") else x for name, x in batch.items()}


def _taken_shares(batch: Any) -> Shares | None:
    """A trainer that samples gets a list of prompts."""
    return Shares.of(batch.pop(SHARES, None)) if isinstance(batch, MutableMapping) else None


def _count_for(shares: Shares | None, count: Any) -> Any:
    """A loss that is divided by the step's labels needs no weight, so its count undoes that."""
    return count if shares is None or count is None or not shares.own else count * shares.weight


def _is_watched(module: Any) -> bool:
    """Whether a hook may read its results."""
    later_hooks = (hook for hook in hooks_of(module) if hook not in forward_pre_hooks(module))
    return has_forward_hooks(module) and not all(map(zero.is_from_deepspeed, later_hooks))


class _Override:
    """Puts a method into its class under another name."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name = name
        self._method = method

    def __set_name__(self, owner: type, own_name: str) -> None:
        delattr(owner, own_name)
        setattr(owner, self._name, self._method)


def _overrides(private_name: str) -> Callable[[Callable[..., Any]], _Override]:
    return partial(_Override, private_name)


class _ContextParallelTrainer:
    """It comes before the trainer among the bases, so `super()` is that trainer."""

    cp: ContextParallel
    accelerator: Any
    args: Any
    compute_loss_func: Any
    label_smoother: Any
    model: Any
    model_wrapped: Any
    model_accepts_loss_kwargs: bool
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool
    # With `cp_size=1` the trainer stays as it is.
    _dealer: Dealer | None = None
    _gathers: OncePerGroup | None = None
    _balanced: BalancedSteps | None = None
    _online: online.Online | None = None
    _alone: ContextParallel | None = None
    _ranks_per_batch = 1  # a fixed group, with the ranks that share its weights under tensor parallelism
    _is_counting = False
    _has_counted = False

    def __init__(
        self,
        *arguments: Any,
        cp_size: int | str,
        cp_strategy: str = "auto",
        max_tokens_per_rank: int | None = None,
        **keywords: Any,
    ) -> None:
        self._is_auto = isinstance(cp_size, str)
        if self._is_auto and cp_size != "auto":
            raise ValueError(f'cp_size must be a number of ranks or "auto", got {cp_size!r}')
        self._cp_size = 1 if self._is_auto else checks.integer("cp_size", cp_size, least=1)
        if max_tokens_per_rank is not None:
            max_tokens_per_rank = checks.integer("max_tokens_per_rank", max_tokens_per_rank, least=1)
            if not self._is_auto:
                raise ValueError('max_tokens_per_rank needs cp_size="auto"; a fixed group runs its batch as it is')
        self._max_tokens_per_rank = max_tokens_per_rank
        self._cp_strategy = checks.one_of("cp_strategy", cp_strategy, [each for each in STRATEGIES if "+" not in each])
        self._cp_group: Any = None
        self._check_overrides()
        self._stand_outermost()
        super().__init__(*arguments, **keywords)
        self._check_that_steps_are_counted()
        self._parallelize_models()
        if self._gathers is not None:
            internals.forget_tensor_parallelism(self)
        if self._is_one_of(online.TRAINERS):
            self._online = online.Online(self, self._balanced)

    def _is_one_of(self, trl_trainers: tuple[str, ...]) -> bool:
        return not set(trl_trainers).isdisjoint(internals.trl_names(type(self)))

    @property
    def _trainer(self) -> Any:
        return super()

    @property
    def _shares(self) -> Shares | None:
        return None if self._gathers is None else self._gathers.shares

    def _open(self, shares: Shares | None) -> None:
        if self._gathers is not None:
            self._gathers.shares = shares

    def _check_overrides(self) -> None:
        public = [name for name in vars(_ContextParallelTrainer) if not name.startswith("_")]
        internals.check_trainer(self, _ContextParallelTrainer, [*public, *_LOADERS, "training_step", "prediction_step"])

    def _check_that_steps_are_counted(self) -> None:
        from transformers import Trainer

        Trainer.get_batch_samples(self, iter(()), 1, self.args.device)
        if not self._has_counted:
            raise internals.override_is_unused(Trainer, internals.COUNT_LABELS)

    def _parallelize_models(self) -> None:
        teachers = list(getattr(self, "teacher_models", {}).values())
        if self._is_auto and len(teachers) > 1:
            raise ValueError(
                'cp_size="auto" does not work with several teachers, since a rank skips those that its own batch does '
                "not name; give cp_size a number"
            )
        for model in self.model, getattr(self, "ref_model", None), *teachers:
            if model is not None:
                self._parallelize(model)
        if self._is_auto:
            self._balanced = self._balanced or BalancedSteps(self, self._max_tokens_per_rank)
            self._balanced.check_loss()

    def _parallelize(self, model: Any) -> None:
        parallelize(model, self.cp)
        if self._is_one_of(_WITH_PROMPTS):
            share_prompts(model)
        if self._is_auto:
            take_own_batches(model)
        if self._alone is not None:
            keep_in_step(model, self._alone)

    def create_accelerator_and_postprocess(self) -> None:
        self._trainer.create_accelerator_and_postprocess()
        accelerator, size = self.accelerator, self._cp_size
        if size > 1:
            self._ranks_per_batch = size * getattr(accelerator.parallelism_config, "tp_size", 1)
        if accelerator.num_processes % size:
            raise ValueError(
                f"cp_size={size} must divide the job's {accelerator.num_processes} processes; start it with torchrun "
                "or accelerate launch, and on CPUs set use_cpu=True"
            )
        if size > 1 or self._is_auto:
            settings.check(self, "auto" if self._is_auto else size)
        if accelerator.num_processes % self._ranks_per_batch:
            raise ValueError(
                f"cp_size={size} times tp_size must divide the job's {accelerator.num_processes} processes; lower "
                "tp_size in the model's DistributedConfig, and give the other ranks to its fsdp_size"
            )
        if dist.is_initialized() and self._cp_group is None:
            self._cp_group = self._new_group()
        self.cp = ContextParallel(self._cp_group, self._cp_strategy)
        moves_weights = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if moves_weights and 1 < size < accelerator.num_processes and self._alone is None:
            self._alone = ContextParallel(dist.new_subgroups(1)[0])
        if size > 1:
            self._dealer = Dealer(accelerator, self._ranks_per_batch)
            self._gathers = OncePerGroup(accelerator, self._ranks_per_batch)
            self.gather_function = accelerator.gather_for_metrics  # as in one process, tensors stay tensors
            if self._is_one_of(online.TRAINERS):
                count_groups_as_processes(self.args, accelerator.num_processes // size)
                self._dealer.keeps_generators = True

    def _new_group(self) -> Any:
        if self._is_auto:  # not the default group, where attention's transfers would queue behind those of the weights
            return dist.new_group(timeout=timedelta(seconds=self.args.ddp_timeout))
        sizes = {"dp": self.accelerator.num_processes // self._ranks_per_batch, "cp": self._cp_size}
        if self._ranks_per_batch > self._cp_size:
            sizes["tp"] = self._ranks_per_batch // self._cp_size
        mesh = dist.init_device_mesh(self.accelerator.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return mesh["cp"]

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """An evaluation marks the model as prepared. accelerate would then leave out DDP, and no one would average."""
        needs_ddp = self.accelerator.distributed_type.value.startswith("MULTI_")
        if needs_ddp and not any(isinstance(each, DistributedDataParallel) for each in self.model_wrapped.modules()):
            internals.forget_preparation(self.model)
            self.model_wrapped = self.model
        return self._trainer.train(*arguments, **keywords)

    def call_model_init(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._trainer.call_model_init(*arguments, **keywords)
        if hasattr(self, "cp"):
            self._parallelize(model)
        return model

    @_overrides(internals.PRECOMPUTE_REFERENCE)
    def _precompute_reference(self, *arguments: Any, **keywords: Any) -> Any:
        """`DPOTrainer` and `KTOTrainer` call it before their constructor ends."""
        self._parallelize_models()
        return getattr(self._trainer, internals.PRECOMPUTE_REFERENCE)(*arguments, **keywords)

    def _stand_outermost(self) -> None:
        """As attributes of the instance, these come before the methods of a subclass of this class too."""
        fronts: dict[str, Any] = {name: partial(self._dealt, name) for name in _LOADERS}
        fronts |= {"training_step": self._training_step, "prediction_step": self._prediction_step}
        if self._is_auto and hasattr(self, "compute_ref_log_probs"):
            fronts["compute_ref_log_probs"] = self._in_passes
        vars(self).update({name: partial(front, getattr(self, name)) for name, front in fronts.items()})

    def _dealt(self, name: str, get_loader: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """TRL's trainers that sample need equally many prompts in each process. In training they always have them."""
        if self._dealer is None:
            return get_loader(*arguments, **keywords)
        if self._online is not None:
            get_loader = partial(self._online.by_group, get_loader)
        self._dealer.marks_short_batches = self._online is None or name == "get_train_dataloader"
        try:
            return get_loader(*arguments, **keywords)
        finally:
            self._dealer.marks_short_batches = False

    def _in_passes(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._balanced is None:
            return method(*arguments, **keywords)
        return self._balanced.without_update(method, *arguments, **keywords)

    def get_tp_size(self) -> int:
        """The count of labels needs no division by a group's size: its gather has left out the repeats."""
        if self._gathers is None:
            return self._trainer.get_tp_size()
        return 1 if self._is_counting else self._ranks_per_batch

    @_overrides(internals.COUNT_LABELS)
    def _count_labels(self, batch_samples: list[Any], *arguments: Any, **keywords: Any) -> Any:
        self._is_counting = self._has_counted = True
        is_over_groups = self.args.average_tokens_across_devices
        try:
            batches = [_without_repeats(batch) for batch in batch_samples] if is_over_groups else batch_samples
            count = getattr(self._trainer, internals.COUNT_LABELS)(batches, *arguments, **keywords)
        finally:
            self._is_counting = False
        return _count_for(self._shares, count) if is_over_groups else count  # in evaluation, the batch is open already

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._balanced is not None:
            return self._balanced.training_step(step, model, inputs, num_items_in_batch)
        self._open(shares := _taken_shares(inputs))
        if self._gathers is None:
            return step(model, inputs, num_items_in_batch)
        if shares is None:
            with self._gathers.in_full_training_batch():
                return step(model, inputs, num_items_in_batch)
        self._gathers.has_weighted = False
        loss = step(model, inputs, _count_for(shares, num_items_in_batch))
        if not self._gathers.has_weighted and len(set(shares.counts)) > 1:
            raise NotImplementedError(
                "the groups have unequal parts of a short batch, which cpattn weighs in accelerator.backward; "
                "call that in training_step, or set dataloader_drop_last=True"
            )
        return loss * shares.weight

    def floating_point_ops(self, inputs: Any) -> float:
        is_repeat = self._shares is not None and not self._shares.own
        return 0 if is_repeat else self._trainer.floating_point_ops(inputs) / self._ranks_per_batch

    def get_batch_samples(self, epoch_iterator: Any, *arguments: Any, **keywords: Any) -> Any:
        batches, count = self._trainer.get_batch_samples(epoch_iterator, *arguments, **keywords)
        if self._balanced is not None:
            self._balanced.open_step(batches, internals.batch_fetched_ahead(epoch_iterator))
        if self._online is not None:
            self._online.open_step(len(batches))
        return batches, count

    @_overrides(internals.COUNT_INPUT_TOKENS)
    def _count_input_tokens(self, inputs: Any) -> None:
        """It is the last to read a training batch."""
        getattr(self._trainer, internals.COUNT_INPUT_TOKENS)(inputs)
        self._open(None)

    def _reads_only_the_loss(self, inputs: Any) -> bool:
        has_own_loss = self.label_smoother is None and self.compute_loss_func is None
        has_own_loss &= self._trainer.compute_loss.__module__ == OwnLoss.__module__
        is_watched = _is_watched(self.model) or _is_watched(pretrained_in(self.model))
        return has_own_loss and not is_watched and inputs.get("labels") is not None

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Where no one can read the logits, the padding is dropped."""
        returns_outputs = arguments[0] if arguments else keywords.get("return_outputs")
        if not returns_outputs and self._reads_only_the_loss(inputs):
            inputs = {"skip_logits": True, **inputs}
        return self._trainer.compute_loss(model, inputs, *arguments, **keywords)

    def _prediction_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **keywords: Any
    ) -> Any:
        """Where only the model's own loss is wanted, evaluation builds no logits either."""
        self._open(_taken_shares(inputs))
        is_overridden = type(self).compute_loss is not _ContextParallelTrainer.compute_loss
        is_overridden |= step.__module__ != "transformers.trainer"
        if prediction_loss_only and not is_overridden and self._reads_only_the_loss(inputs):
            inputs = {**inputs, "skip_logits": True}
        with nullcontext() if self._online is None else self._online.preparing_once():
            return self._in_passes(step, model, inputs, prediction_loss_only, *rest, **keywords)

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """The loop repeats each batch's loss for as many samples as it takes a device to have."""
        stated = self.args.per_device_eval_batch_size
        if self._dealer is not None:
            self.args.per_device_eval_batch_size = self._dealer.per_group(stated)
        try:
            return self._trainer.evaluation_loop(*arguments, **keywords)
        finally:
            self.args.per_device_eval_batch_size = stated
            self._open(None)


class _InnermostStep:
    """It comes just before `Trainer` among the bases. So a subclass's `training_step` sees a whole step's gradients."""

    _balanced: BalancedSteps | None
    _online: online.Online | None

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        own_step = super().training_step  # type: ignore[misc]

        def of_batch(batch: Any) -> Any:
            return own_step(model, batch, *arguments, **keywords)

        def step() -> Any:
            return of_batch(inputs) if self._balanced is None else self._balanced.with_update(of_batch, model, inputs)

        return step() if self._online is None else self._online.training_step(step)


def with_context_parallel(trainer_class: type[T]) -> type[T]:
    """A subclass of a trainer that splits each sequence over a group of ranks.

    The subclass takes `cp_size`, and optionally `cp_strategy`. It applies `parallelize` to the model and to any
    reference model or teacher, and has the `ContextParallel` as its attribute `cp`.

    With `cp_size="auto"`, each rank loads its own batches as under data parallelism, and a step gives the same update.
    All ranks' samples then run as one balanced row without padding. `max_tokens_per_rank` repacks a step into the
    fewest passes that fit.

    With a number, each group of so many consecutive ranks gets its own batches of `per_device_train_batch_size`.

    Args:
        trainer_class: `Trainer`; TRL's `SFTTrainer`, `RewardTrainer`, `DPOTrainer`, `KTOTrainer`, `GRPOTrainer`,
            `RLOOTrainer` or `DistillationTrainer`; or a subclass of one of them.

    Returns:
        The subclass. Its constructor raises `ValueError` for a setting that clashes with context parallelism.

    Raises:
        TypeError: If it is no `Trainer`.
        NotImplementedError: For TRL's other trainers. The subclass raises it if the trainer lacks a method that cpattn
            overrides.
    """
    from transformers import Trainer  # importing it takes seconds

    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        raise TypeError(f"trainer_class must be transformers' Trainer or a subclass of it, got {trainer_class!r}")
    if issubclass(trainer_class, _ContextParallelTrainer):
        return trainer_class
    from_trl = internals.trl_names(trainer_class)
    if from_trl and from_trl[0] not in _TRL_TRAINERS:
        raise NotImplementedError(
            f"with_context_parallel takes TRL's {', '.join(_TRL_TRAINERS)}, but not {from_trl[0]}: that one "
            "is not known to give the same results. Write the loop with huggingface.parallelize, "
            "huggingface.generate and huggingface.token_log_probs."
        )
    innermost = type("Trainer", (_InnermostStep, OwnLoss, Trainer), {})
    bases = (innermost,) if trainer_class is Trainer else (trainer_class, innermost)
    return type(f"ContextParallel{trainer_class.__name__}", (_ContextParallelTrainer, *bases), {})
