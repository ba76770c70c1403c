"""What becomes of each of the trainers' settings. The tests compare the honoured ones with one process."""

from __future__ import annotations

import re
from typing import Any

from ...fields import HONOURED, IRRELEVANT, REFUSED, Row, refuse_changed, unlisted
from .. import internals, zero

# The fields of `TrainingArguments` and its subclass for Seq2Seq in transformers 5.27, and of the configs of
# the trainers that we take in TRL 1.21.
TABLE = (
    Row(
        HONOURED,
        "every rank runs one process's loader, and takes its group's part of each batch",
        "per_device_* precompute_ref_batch_size gradient_accumulation_steps num_train_epochs max_steps seed data_seed "
        "dataloader_drop_last dataloader_num_workers dataloader_persistent_workers ignore_data_skip sortish_sampler",
    ),
    Row(
        HONOURED,
        "likewise, but for the values that `check` refuses",
        "train_sampling_strategy length_column_name dataloader_in_order accelerator_config parallelism_config "
        "fsdp fsdp_config deepspeed",
    ),
    Row(HONOURED, "each rank draws for its own tokens", "neftune_noise_alpha disable_dropout"),
    Row(
        HONOURED,
        "the trainer's own loss runs on the whole batch's results",
        "average_tokens_across_devices label_smoothing* label_names loss_type loss_weights router_aux_loss_coef beta "
        "ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau center_rewards_coefficient "
        "precompute_ref_log_probs sync_ref_model ref_model_*",
    ),
    Row(
        HONOURED,
        "gathers take each group once, and its real samples only",
        "include_num_input_tokens_seen include_for_metrics batch_eval_metrics prediction_loss_only "
        "eval_do_concat_batches eval_use_gather_object eval_accumulation_steps",
    ),
    Row(HONOURED, "the model's call", "padding_free packing eval_packing use_cache"),
    Row(
        HONOURED,
        "`generate` runs unsharded",
        "predict_with_generate generation_num_beams generation_max_length generation_config",
    ),
    Row(
        HONOURED,
        "a group counts as one process, and its first rank calls the reward functions",
        "generation_batch_size steps_per_generation num_generations* num_iterations reward_* scale_rewards "
        "multi_objective_aggregation normalize_advantages mask_truncated_completions num_completions_to_print",
    ),
    Row(
        HONOURED,
        "a group's ranks get the same rollouts",
        "max_completion_length temperature top_p top_k min_p repetition_penalty generation_kwargs cache_implementation",
    ),
    Row(HONOURED, "likewise, but for the values that `check` refuses", "use_vllm vllm_* ds3_*"),
    Row(
        HONOURED,
        "TRL's own loss runs on each of its micro-batches",
        "epsilon* delta sapo_* vespo_* importance_sampling_level top_entropy_quantile entropy_* use_adaptive_entropy "
        "off_policy_mask_threshold use_bias_correction_kl cast_lm_head_to_fp32 *desirable_weight",
    ),
    Row(REFUSED, "which has an attention of its own", "use_transformers_continuous_batching"),
    Row(REFUSED, "which changes the batch only on the ranks that run out of memory", "auto_find_batch_size"),
    Row(REFUSED, "which replaces the model's forward; cpattn's loss builds no logits either", "use_liger_kernel"),
    Row(
        IRRELEVANT,
        "details of a refused setting",
        "liger_kernel_config transformers_continuous_batching_config use_transformers_paged "
        "max_tool_calling_iterations",
    ),
    Row(
        IRRELEVANT,
        "how samples are made, which is alike on all ranks",
        "dataset_* shuffle_dataset chat_template_* eos_token pad_token max_length truncation_mode packing_strategy "
        "pad_to_multiple_of completion_only_loss assistant_only_loss remove_unused_columns dataloader_pin_memory "
        "dataloader_prefetch_factor dataloader_multiprocessing_context",
    ),
    Row(
        IRRELEVANT,
        "they act on the averaged gradients",
        "learning_rate lr_* warmup_steps optim* weight_decay adam_* max_grad_norm ddp_*",
    ),
    Row(
        IRRELEVANT,
        "how a model is loaded and run",
        "teacher_model_* model_init_kwargs trust_remote_code use_cpu local_rank bf16* fp16* tf32 full_determinism "
        "activation_* gradient_checkpointing* torch_* debug skip_memory_metrics",
    ),
    Row(
        IRRELEVANT,
        "when and where results go",
        "output_dir log* disable_tqdm report_to run_name project trackio_* eval_strategy eval_steps eval_delay "
        "eval_on_start save_* enable_jit_checkpoint push_to_hub hub_* load_best_model_at_end metric_for_best_model "
        "greater_is_better restore_callback_states_from_checkpoint resume_from_checkpoint do_*",
    ),
)
_WITHOUT_TENSOR_PARALLELISM = {"KTOTrainer", "GRPOTrainer", "RLOOTrainer", "DistillationTrainer"}
_PACKAGES = "transformers.", "trl."
_TELLING_WORDS = re.compile(r"data|sampl|shuffle|batch|pack|token|label|seed|random|noise|dropout|loss|metric|parallel")


def unknown_fields(arguments_class: type) -> list[Any]:
    return unlisted(TABLE, arguments_class, _PACKAGES)


def _clash(trainer: Any) -> str | None:
    state, arguments = trainer.accelerator.state, trainer.args
    for kind in ("cp", "sp"):
        if getattr(trainer.accelerator.parallelism_config, f"{kind}_size", 1) > 1:
            return f"accelerate's own parallelism; set {kind}_size=1 in its ParallelismConfig"
    if trainer.is_deepspeed_enabled and (clash := zero.clash(state.deepspeed_plugin.deepspeed_config)) is not None:
        return clash
    is_partitioned = trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3
    if is_partitioned and not getattr(arguments, "ds3_gather_for_generation", True) and not arguments.use_vllm:
        return "ds3_gather_for_generation=False, after which TRL's loss finds its output layer empty; unset it"
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        return "FSDP1; set fsdp_version to 2"
    if arguments.torch_compile and hasattr(arguments, "teacher_model_init_kwargs"):
        return "torch_compile in distillation, whose forward pass then goes past DDP; compile the layers instead"
    if getattr(arguments, "use_vllm", False) and arguments.vllm_mode != "server":
        return "vLLM inside the training processes; set vllm_mode='server'"
    if getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None):
        return "tools or environment_factory, which every rank would run; run them in GRPO's rollout_func"
    refused = (row for row in TABLE if row.verdict == REFUSED and getattr(arguments, row.names, False))
    return next((f"{row.names}, {row.reason}; unset it" for row in refused), None)


def _clash_with_split_layers(trainer: Any, cp_size: int | str) -> str | None:
    """transformers splits a model as it loads it, by its `DistributedConfig`."""
    split = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    for kind in ("pp", "ep"):
        if (getattr(split, f"{kind}_size", None) or 1) > 1:
            return f"the model's pipeline or expert parallelism; set {kind}_size=1 in its DistributedConfig"
    tp_size = getattr(trainer.accelerator.parallelism_config, "tp_size", 1)
    if tp_size == 1:
        return None
    if tp_size != getattr(trainer.model, "tp_size", None):
        return f"tp_size={tp_size} for a model that was not loaded so; give from_pretrained a DistributedConfig"
    if cp_size == "auto":
        return "tensor parallelism; give cp_size a number, or set tp_size=1"
    if not _WITHOUT_TENSOR_PARALLELISM.isdisjoint(internals.trl_names(type(trainer))):
        return "tensor parallelism in this trainer, which is not known to give the same update; set tp_size=1"
    if trainer.is_deepspeed_enabled:
        return "tensor parallelism under DeepSpeed; drop deepspeed, or set tp_size=1"
    if hasattr(trainer.model, "peft_config"):
        return "PEFT under tensor parallelism, which is not known to give the same update; set tp_size=1"
    is_accumulated = trainer.args.gradient_accumulation_steps > 1
    if is_accumulated and internals.SUMS_AFTER_EVERY_PASS in internals.split_styles(trainer.model).values():
        return (
            "gradient accumulation under this model's tensor parallelism, where transformers counts the earlier "
            "batches too often in the gradients of some norms; set gradient_accumulation_steps=1"
        )
    return None


def _clash_with_dealing(trainer: Any) -> str | None:
    arguments = trainer.args
    if arguments.train_sampling_strategy == "batch_rebalance":
        return "train_sampling_strategy='batch_rebalance', which deals by rank; choose another"
    if trainer.accelerator.dispatch_batches:
        return "dispatch_batches=True, which deals by rank; unset it"
    if not arguments.dataloader_in_order and arguments.dataloader_num_workers > 1:
        return "dataloader_in_order=False, under which a group's ranks would get different batches; unset it"
    return None


def check(trainer: Any, cp_size: int | str) -> None:
    """Under `"auto"` the loader and the gathers are the trainer's own, so their settings are too."""
    clash = _clash(trainer) or _clash_with_split_layers(trainer, cp_size)
    if (clash := clash or (None if cp_size == "auto" else _clash_with_dealing(trainer))) is not None:
        raise ValueError(f"cp_size={cp_size!r} does not work with {clash}")
    if cp_size == "auto":
        return
    telling = (field for field in unknown_fields(type(trainer.args)) if _TELLING_WORDS.search(field.name))
    # The arguments' constructor turns a `None` into `False`.
    changed = [field for field in telling if field.default is not None or getattr(trainer.args, field.name)]
    refuse_changed(trainer.args, changed, "this transformers or TRL")
