"""Under a fixed `cp_size`, TRL's trainers that sample take each group for one process.

They count processes, gather rewards, and slice the advantages by their index. While that code runs, it sees groups in
place of ranks. The rest of the trainer, which saves and loads by rank, sees the real accelerator.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ....distributed import exchange
from ....distributed.context import ContextParallel
from ....utils.attributes import attribute_set
from .. import internals, patches, zero
from ..batch.shard import suspended
from ..layers import noise, pictures
from ..wrapping import pretrained_in

_OF_PROMPTS = "prompt_ids", "prompt_mask", *pictures.INPUTS


def count_groups_as_processes(arguments: Any, groups: int) -> None:
    """TRL's config has derived its generation batch from the number of ranks, and kept no note of what it was given."""
    if not hasattr(arguments, "generation_batch_size"):
        return
    per_step, steps = arguments.per_device_train_batch_size * groups, arguments.steps_per_generation
    if per_step * steps % arguments.num_generations:
        raise ValueError(
            f"a group counts as one process, so the generation batch has {per_step * steps} rollouts: "
            f"per_device_train_batch_size times {groups} groups times steps_per_generation. Make that a multiple of "
            f"num_generations={arguments.num_generations}"
        )
    per_prompt = arguments.num_generations_eval or arguments.num_generations
    if arguments.eval_strategy != "no" and arguments.per_device_eval_batch_size * groups % per_prompt:
        raise ValueError(
            f"a group counts as one process, so per_device_eval_batch_size times {groups} groups must be a multiple "
            f"of the {per_prompt} generations in evaluation"
        )
    stated, arguments.generation_batch_size = arguments.generation_batch_size, per_step * steps
    if steps != arguments.gradient_accumulation_steps and stated != per_step * steps:
        warnings.warn(
            f"a group counts as one process, so steps_per_generation={steps} makes a generation batch of "
            f"{per_step * steps}. If you have set that, all is well. If you have set generation_batch_size={stated}, "
            f"set steps_per_generation={stated // per_step} in its place.",
            stacklevel=2,
        )


class _ByGroup:
    """An accelerator whose processes are the groups. Its gathers take each group once already."""

    def __init__(self, accelerator: Any, cp: ContextParallel) -> None:
        groups = {
            "num_processes": accelerator.num_processes // cp.size,
            "process_index": accelerator.process_index // cp.size,
        }
        vars(self).update(groups, _accelerator=accelerator, _cp=cp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._accelerator, name, value)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        from accelerate.utils import recursively_apply

        if reduction == "sum" and self._cp.rank > 0:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return self._accelerator.reduce(tensor, reduction, scale)


def _no_reward(prompts: list[Any], **keywords: Any) -> list[float]:
    return [0.0] * len(prompts)


def _needs_all_ranks(reward: Any) -> bool:
    return isinstance(reward, nn.Module) and zero.is_partitioned(reward)


def _with_sharded_weights(trainer: Any) -> set[Any]:
    """The policy and the reference model, with and without PEFT's wrapper."""
    if not trainer.is_fsdp_enabled and not zero.is_partitioned(trainer.model):
        return set()
    models = {trainer.model, trainer.ref_model} - {None}
    return models | set(map(pretrained_in, models))


def _refuse_lone_call(module: Any, inputs: Any) -> NoReturn:
    raise NotImplementedError(
        "a reward function runs on one rank of a group, so it cannot call a model that FSDP has sharded, or ZeRO-3; "
        "compute that in rollout_func, which all ranks call, and return it as an extra field"
    )


class GroupAsProcess:
    """For a trainer whose constructor has ended."""

    def __init__(self, trainer: Any) -> None:
        from transformers import set_seed

        self._trainer, self._cp = trainer, trainer.cp
        self._view = _ByGroup(trainer.accelerator, trainer.cp)
        self._files = internals.trl_files(type(trainer))
        set_seed(trainer.args.seed + self._view.process_index)
        if not hasattr(trainer.args, "generation_batch_size"):  # these have room for the samples of all ranks
            logs = internals.logged_samples(trainer)
            logs.update({name: deque(maxlen=each.maxlen // self._cp.size) for name, each in logs.items()})
        if trainer.use_vllm:
            engine = trainer.vllm_generation
            engine.generate = partial(self._with_vllm, engine.generate)

    def _gathering(self, files: list[str]) -> ExitStack:
        def gather(own: Callable[..., Any], tensor: Tensor) -> Any:
            return self._view.gather(tensor)

        def gather_object(own: Callable[..., Any], objects: list[Any]) -> Any:
            return own([] if self._cp.rank > 0 else objects)

        stand_ins = patches.in_this_thread(gather), patches.in_this_thread(gather_object)
        return patches.standing_in(files, dict(zip(internals.GATHERS, stand_ins, strict=True)))

    def _with_vllm(self, generate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Its transfer of weights needs the real ranks."""
        engine = self._trainer.vllm_generation
        with attribute_set(engine, "accelerator", self._view), self._gathering([type(engine).__module__]):
            return generate(*arguments, **keywords)

    def run(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with attribute_set(self._trainer, "accelerator", self._view), self._gathering(self._files):
            return method(*arguments, **keywords)

    def _rollouts_of_first_rank(self, rollout_func: Callable[..., Any], *arguments: Any) -> Any:
        """All ranks call it, since it may call the model."""
        return exchange.of_first_rank(self._cp, "their rollouts", rollout_func(*arguments), self._view.device)

    def sample_and_score(self, method: Callable[..., Any], inputs: Any) -> Any:
        trainer = self._trainer
        with ExitStack() as stack:
            if getattr(trainer, "rollout_func", None) is not None:
                shared = partial(self._rollouts_of_first_rank, trainer.rollout_func)
                stack.enter_context(attribute_set(trainer, "rollout_func", shared))
            batch = self.run(method, inputs)
        noise.follow_first_rank(self._cp, self._view.device)  # a reward function may have drawn; TRL shuffles next
        return batch | self._of_first_rank(batch)

    def _of_first_rank(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """A subclass may have drawn for these in between. The model's call checks that the prompts are the same."""
        tensors = {name: x for name, x in batch.items() if isinstance(x, Tensor)}
        own = {name: x.cpu() for name, x in tensors.items() if name not in _OF_PROMPTS}
        firsts = exchange.of_first_rank(self._cp, "their advantages", own, self._view.device)
        return {name: x.to(tensors[name].device) for name, x in firsts.items()}

    def check_loss(self, loss: Tensor) -> None:
        """Each rank has the gradient of its own tokens, so the sum is right only if all have the same loss."""
        losses = self._cp.sharding(self._cp.size).unshard(loss.detach().float().reshape(1), 0).cpu()
        if not torch.allclose(losses, losses[:1], rtol=1e-3, atol=1e-6, equal_nan=True):
            raise RuntimeError(
                f"a group's ranks have different losses, {losses.tolist()}. A reward function runs on one of them, "
                "so it must not change the trainer or the model; do that in a callback"
            )

    def calculate_rewards(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The gather takes those of a group's first rank, so only that one calls the reward functions.

        If they call a model, it runs unsharded. A reward model that ZeRO-3 has partitioned runs on every rank.
        """
        functions = self._trainer.reward_funcs
        own = [each if self._cp.rank == 0 or _needs_all_ranks(each) else _no_reward for each in functions]
        with attribute_set(self._trainer, "reward_funcs", own), suspended(), ExitStack() as stack:
            for module in _with_sharded_weights(self._trainer):
                stack.enter_context(module.register_forward_pre_hook(_refuse_lone_call, prepend=True))
            return self.run(method, *arguments, **keywords)
