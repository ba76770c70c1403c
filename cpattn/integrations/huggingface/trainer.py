"""`with_context_parallel`: a `Trainer` whose ranks share sequences in groups.

To `Trainer` and accelerate, a group looks as one of tensor parallelism does: its ranks get the same batch, and each
has the whole loss.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from ...distributed.context import ContextParallel
from ...planning.problem import STRATEGIES
from ...utils import checks
from .parallel import parallelize

T = TypeVar("T")
_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")


def _clashes(trainer: Any) -> str | None:
    state, arguments = trainer.accelerator.state, trainer.args
    for kind in ("cp", "sp", "tp"):
        if getattr(trainer.accelerator.parallelism_config, f"{kind}_size", 1) > 1:
            return f"accelerate's own parallelism; set {kind}_size=1 in its ParallelismConfig"
    if trainer.is_deepspeed_enabled:
        config = state.deepspeed_plugin.deepspeed_config
        if config.get("sequence_parallel_size", 1) > 1 or config.get("tensor_parallel", {}).get("autotp_size", 1) > 1:
            return "DeepSpeed's own sequence or tensor parallelism; remove that from its config"
        if state.deepspeed_plugin.zero_stage == 3:
            return "DeepSpeed's ZeRO stage 3; use FSDP2, or a lower stage"
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        return "FSDP1; set fsdp_version to 2"
    if arguments.train_sampling_strategy == "batch_rebalance":
        return "train_sampling_strategy='batch_rebalance', which deals by rank; choose another"
    if trainer.accelerator.dispatch_batches:
        return "dispatch_batches=True, which deals by rank; unset it"
    return None


class _OncePerGroup:
    """Makes an accelerator's gathers take one rank of each group, since the others repeat it."""

    def __init__(self, accelerator: Any, cp: ContextParallel) -> None:
        self._cp = cp
        self._groups = accelerator.num_processes // cp.size
        self._gather: Callable[..., Any] = accelerator.gather
        self._gather_for_metrics: Callable[..., Any] = accelerator.gather_for_metrics
        accelerator.gather, accelerator.gather_for_metrics = self.gather, self.gather_for_metrics

    def _of_first_ranks(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self._groups, self._cp.size, len(x) // self._groups // self._cp.size))[:, 0].flatten(
            0, 1
        )

    def gather(self, tensor: Any) -> Any:
        from accelerate.utils import recursively_apply

        return recursively_apply(self._of_first_ranks, self._gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        from accelerate.utils import recursively_apply

        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_repeat = use_gather_object and self._cp.rank > 0
        return self._gather_for_metrics([] if is_repeat else input_data, use_gather_object=use_gather_object)


class _ContextParallelTrainer:
    """It comes before the trainer among the bases, so `super()` is that trainer."""

    cp: ContextParallel
    accelerator: Any
    args: Any
    compute_loss: Any
    compute_loss_func: Any
    label_smoother: Any

    def __init__(self, *arguments: Any, cp_size: int, cp_strategy: str = "auto", **keywords: Any) -> None:
        self._cp_size = checks.integer("cp_size", cp_size, least=1)
        self._cp_strategy = checks.one_of("cp_strategy", cp_strategy, [each for each in STRATEGIES if "+" not in each])
        self._cp_mesh: Any = None
        super().__init__(*arguments, **keywords)
        self._parallelize_models()

    @property
    def _trainer(self) -> Any:
        return super()

    def _parallelize_models(self) -> None:
        for name in ("model", "ref_model"):
            if (model := getattr(self, name, None)) is not None:
                parallelize(model, self.cp)

    def create_accelerator_and_postprocess(self) -> None:
        self._trainer.create_accelerator_and_postprocess()
        accelerator, size = self.accelerator, self._cp_size
        if accelerator.num_processes % size:
            raise ValueError(
                f"cp_size={size} must divide the job's {accelerator.num_processes} processes; start it with torchrun "
                "or accelerate launch, and on CPUs set use_cpu=True"
            )
        if size > 1 and (clash := _clashes(self)) is not None:
            raise ValueError(f"cp_size={size} does not work with {clash}")
        if dist.is_initialized() and self._cp_mesh is None:
            shape = accelerator.num_processes // size, size
            self._cp_mesh = dist.init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("dp_shard", "tp"))
        self.cp = ContextParallel(None if self._cp_mesh is None else self._cp_mesh["tp"], self._cp_strategy)
        if size > 1:
            accelerator._prepare_device_mesh = lambda: self._cp_mesh  # it deals batches by this mesh
            accelerator.dataloader_config.dispatch_batches = False
            _OncePerGroup(accelerator, self.cp)
            by_objects = self.args.eval_use_gather_object
            self.gather_function = partial(accelerator.gather_for_metrics, use_gather_object=by_objects)

    def call_model_init(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._trainer.call_model_init(*arguments, **keywords)
        if hasattr(self, "cp"):
            parallelize(model, self.cp)
        return model

    def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
        """`DPOTrainer` calls it before its constructor ends."""
        self._parallelize_models()
        return self._trainer._precompute_ref_logps(*arguments, **keywords)

    def _get_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        """A group's workers get the same seeds, so that a random collator gives its ranks the same batch."""
        loader = self._trainer._get_dataloader(*arguments, **keywords)
        inner = getattr(loader, "base_dataloader", loader)
        if isinstance(inner.worker_init_fn, partial) and "rank" in inner.worker_init_fn.keywords:
            inner.worker_init_fn = partial(inner.worker_init_fn, rank=self.args.process_index // self._cp_size)
        return loader

    def get_tp_size(self) -> int:
        return self._trainer.get_tp_size() * self._cp_size

    def _get_num_items_in_batch(self, *arguments: Any, **keywords: Any) -> Any:
        """`Trainer` divides the gathered count by a group's size, but the gather has left out the repeats already."""
        count = self._trainer._get_num_items_in_batch(*arguments, **keywords)
        return None if count is None else count * self._cp_size

    def floating_point_ops(self, inputs: Any) -> float:
        return self._trainer.floating_point_ops(inputs) / self._cp_size

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **keywords: Any) -> Any:
        """Where only the model's own loss is wanted, evaluation builds no logits either."""
        has_own_loss = self.label_smoother is None and self.compute_loss_func is None
        has_own_loss &= self.compute_loss.__module__ == "transformers.trainer"
        if prediction_loss_only and has_own_loss and inputs.get("labels") is not None:
            inputs = {**inputs, "skip_logits": True}
        return self._trainer.prediction_step(model, inputs, prediction_loss_only, *rest, **keywords)


def with_context_parallel(trainer_class: type[T]) -> type[T]:
    """A subclass of a trainer that splits each sequence over a group of ranks.

    The subclass takes `cp_size`, the number of consecutive ranks in a group, and optionally `cp_strategy`. Each group
    gets its own batches of `per_device_train_batch_size`. It applies `parallelize` to the model and to any reference
    model, and has the `ContextParallel` as its attribute `cp`.

    Args:
        trainer_class: `Trainer`, TRL's `SFTTrainer`, `DPOTrainer` or `RewardTrainer`, or a subclass of one of them.

    Returns:
        The subclass. Its constructor raises `ValueError` for a setting that clashes with context parallelism.

    Raises:
        TypeError: If it is no `Trainer`.
        NotImplementedError: For TRL's other trainers.
    """
    from transformers import Trainer  # importing it takes seconds

    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        raise TypeError(f"trainer_class must be transformers' Trainer or a subclass of it, got {trainer_class!r}")
    if issubclass(trainer_class, _ContextParallelTrainer):
        return trainer_class
    from_trl = next((each for each in trainer_class.__mro__ if each.__module__.startswith("trl.")), None)
    if from_trl is not None and from_trl.__name__ not in _TRL_TRAINERS:
        raise NotImplementedError(
            f"with_context_parallel takes TRL's {', '.join(_TRL_TRAINERS)}, but not {from_trl.__name__}: that one "
            "samples or compares sequences by rank, so a group's ranks would not share a batch. Write the loop with "
            "huggingface.parallelize and huggingface.token_log_probs."
        )
    return type(f"ContextParallel{trainer_class.__name__}", (_ContextParallelTrainer, trainer_class), {})
