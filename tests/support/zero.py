"""Trainers under real DeepSpeed, on a pool's ranks."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from .accelerated import launched


def config(stage):
    """The buckets are small, and stage 3 keeps no weight for longer than it must, as with a large model."""
    if stage is None:
        return None
    options = {"stage": stage, "reduce_bucket_size": 2100, "allgather_bucket_size": 2100}
    if stage == 3:
        options |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        options |= {"stage3_prefetch_bucket_size": 1000, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    return dict.fromkeys(automatic.split(), "auto") | {"zero_optimization": options}


@contextmanager
def _with_deepspeed():
    """The rank is afterwards as it was."""
    import deepspeed
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    with (
        launched(),
        mock.patch.dict(os.environ),
        mock.patch.dict(deepspeed.ops.__compatible_ops__, clear=True),  # it would compile its own collectives
        mock.patch.object(torch.nn.functional, "linear", torch.nn.functional.linear),
    ):
        deepspeed.init_distributed("gloo")  # which accelerate leaves out under use_cpu
        try:
            yield
        finally:
            unset_hf_deepspeed_config()


def launched_at(stage):
    """With `None`, there is no DeepSpeed."""
    return launched() if stage is None else _with_deepspeed()


def whole_weights(trainer):
    import deepspeed

    weights = dict(trainer.model.named_parameters())
    is_partitioned = any(hasattr(x, "ds_id") for x in weights.values())
    if is_partitioned:
        trainer.model_wrapped.empty_partition_cache()  # an evaluation leaves prefetched ones in flight
    with deepspeed.zero.GatheredParameters(list(weights.values())) if is_partitioned else nullcontext():
        return {name: x.detach().clone() for name, x in weights.items()}


def outcome(trainer):
    """The weights and all logs. The count of operations has the padding, which depends on how a step is split."""
    is_compared = lambda name, x: x is not None and not name.endswith(("time", "second", "flos"))  # noqa: E731
    logs = [{name: float(x) for name, x in log.items() if is_compared(name, x)} for log in trainer.state.log_history]
    return {"weights": whole_weights(trainer), "logs": logs}
