"""Every private or undocumented name of transformers, TRL and accelerate that cpattn relies on.

No other module of the adapter spells one. Each section says what happens if a later release changes its names.
Those that only single models have are in `quirks.py`, and DeepSpeed's are in `zero.py`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import metadata
from pkgutil import resolve_name
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

TESTED_WITH = {"transformers": "5.27", "trl": "1.21", "accelerate": "1.16"}


def cure(package: str) -> str:
    return (
        f"upgrade cpattn, or install {package} {TESTED_WITH[package]}, which it was tested with "
        f"(this is {metadata.version(package)})"
    )


def _missing(package: str, name: str) -> NotImplementedError:
    return NotImplementedError(
        f"cpattn relies on {name} of {package}, which is missing or has changed; {cure(package)}"
    )


def _imported(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(str(_missing("transformers", path))) from error


# ---- Functions that are imported. If one is missing, so is this adapter.

eager_mask = _imported("transformers.masking_utils:eager_mask")
sdpa_mask = _imported("transformers.masking_utils:sdpa_mask")
sdpa_attention = _imported("transformers.integrations.sdpa_attention:sdpa_attention_forward")
causal_lm_loss = _imported("transformers.loss.loss_utils:ForCausalLMLoss")
classifier_of_last_token = _imported("transformers.modeling_layers:GenericForSequenceClassification")

# With other parameters that loss may mean something else. Then it gets the gathered logits.
CAUSAL_LM_LOSS_PARAMETERS = (
    "logits",
    "labels",
    "vocab_size",
    "num_items_in_batch",
    "ignore_index",
    "shift_labels",
    "kwargs",
)


# ---- Attributes of models and configs. `check_models` refuses a release that lacks one.


def attention_name(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention_name(config: Any, name: str | None) -> None:
    """The public setter would also switch the configs inside it, such as a vision tower's."""
    config._attn_implementation_internal = name


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def has_recurrent_state(model: Any) -> bool:
    """Only models from outside transformers set this. Its own tell it by their `layer_types`."""
    return getattr(model, "_is_stateful", False)


def own_loss_function(model: Any) -> Any:
    """The one that was assigned to `model.loss_function`, or `None`."""
    return getattr(model, "_loss_function", None)


@contextmanager
def with_loss_function(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    """The public setter cannot be undone for a model that had none of its own."""
    state, name = vars(model), "_loss_function"
    before = {name: state[name]} if name in state else {}
    state[name] = function
    try:
        yield
    finally:
        del state[name]
        state.update(before)


def check_models() -> None:
    for name in ("_supports_sdpa", "_can_set_attn_implementation"):
        if not hasattr(PreTrainedModel, name):
            raise _missing("transformers", f"PreTrainedModel.{name}")
    config = PreTrainedConfig()
    set_attention_name(config, "cpattn")
    if attention_name(config) != "cpattn":
        raise _missing("transformers", "PreTrainedConfig._attn_implementation_internal")
    model = SimpleNamespace()
    with with_loss_function(model, check_models):
        if PreTrainedModel.loss_function.fget(model) is not check_models:
            raise _missing("transformers", "PreTrainedModel._loss_function")


# ---- Mask functions. One that is unknown is refused, and `batch/mask_meanings.py` tries those that are known.

# The functions of `transformers.masking_utils` that make a mask function, and what we call its kind.
MASK_KINDS = {
    "and_masks": "and",
    "or_masks": "or",
    "remap_positions_for_packed_sequence": "within documents",
    "packed_sequence_mask_function": "documents",
    "bidirectional_mask_function": "full",
    "causal_mask_function": "causal",
    "sliding_window_overlay": "window",
    "sliding_window_bidirectional_overlay": "window on both sides",
    "chunked_overlay": "chunks",
    "blockwise_overlay": "blocks",
}
# The variables in their closures, and what we call those.
MASK_VARIABLES = {
    "mask_functions": "parts",
    "mask_function": "inner",
    "packed_sequence_mask": "documents",
    "position_ids": "positions",
    "block_sequence_ids": "blocks",
    "left_padding": "padding",
    "sliding_window": "size",
    "chunk_size": "size",
}


class OpenedMask(NamedTuple):
    maker: str  # the name in transformers
    kind: str | None  # `None` if it is unknown
    held: dict[str, Any]  # its closure, by our names


def open_mask(function: Callable[..., Any]) -> OpenedMask:
    maker = function.__qualname__.split(".")[0]
    closure = inspect.getclosurevars(function).nonlocals
    return OpenedMask(maker, MASK_KINDS.get(maker), {MASK_VARIABLES.get(name, name): x for name, x in closure.items()})


def mask_holding(function: Any, values: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of a mask function, with these values in its closure."""
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        our_name = MASK_VARIABLES.get(name, name)
        cells.append(CellType(values[our_name]) if our_name in values else cell)
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))


# ---- Functions of which each model's file has its own copy.

EAGER_ATTENTION = "eager_attention_forward"  # without it, unsharded calls run cpattn's attention
BALANCING_LOSS = "load_balancing_loss_func"  # without it, or with another formula, the router logits are gathered
# By these the recurrent layers mix tokens. A model that does so in another way fails its trial, and is refused.
RECURRENT_FUNCTIONS = {
    "causal_conv1d_fn": "convolution",
    "causal_conv1d_forward": "convolution module",
    "torch_chunk_gated_delta_rule": "delta rule",
    "chunk_kimi_delta_attention": "delta rule",
    "mamba2_chunk_scan": "mamba2",
    "mamba2_split_conv1d_scan_combined": "fused layer",
}
RECURRENT_PADDING = "create_recurrent_attention_mask"
# By these an indexer chooses keys. A model that does so in another way fails its trial, and is refused.
MAKE_INDEXED_MASK = "create_compression_mask"
INDEXER_FUNCTIONS = {
    "prepare_indexer_keys": "keys",
    "prepare_compression_groups": "groups",
    "compress_kv": "pooled",
    "select_indexer_tokens": "best tokens",
    "select_compression_indices": "best groups",
    "build_attention_mask_from_topk": "mask of tokens",
    "build_selection_mask": "mask of pooled",
}
COMPRESSION_MASK = "compression"  # its name among the masks of DeepSeek V4
ROTATE = "apply_rotary_pos_emb"


# ---- Methods whose work cpattn does in their place. Each is known by the names that its code reads.

EXPAND = "expand_kv"  # with other names, the layer expands its keys itself
_NAMES_IN_EXPAND = (
    "shape qk_nope_head_dim v_head_dim kv_b_proj view transpose torch split expand new_empty qk_rope_head_dim copy_"
)
# With other names in these two, the model is refused.
NAMES_IN_COMPRESSOR = (
    "shape get_compression_tail layer_idx compress_kv kv_proj gate_proj position_bias overlap_groups kv_norm "
    "rotary_emb apply_rotary_pos_emb unsqueeze squeeze update_compressed_states compress_rate indexer "
    "build_selection_mask masked_fill diff torch arange device"
)
NAMES_IN_BLOCK_INDEXER = (
    "shape q_norm q_proj view head_dim transpose k_norm k_proj apply_rotary_pos_emb torch arange device "
    "update_compressed_states squeeze layer_idx unsqueeze clamp_max diff gather matmul float masked_fill block_size F "
    "pad unflatten amax local_blocks select_topk_indices topk_blocks config _attn_implementation flatten clamp_min "
    "expand num_heads clamp"
)


def reads_only(module: Any, method: str, names: str) -> bool:
    """Whether its class has that method from transformers, with just these names."""
    function = inspect.unwrap(getattr(type(module), method, object))
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers."):
        return False
    return set(function.__code__.co_names) == set(names.split())


def expands_as_known(module: Any) -> bool:
    return reads_only(module, EXPAND, _NAMES_IN_EXPAND) and file_and_name(module)[0].startswith("transformers.")


def up_projection(module: Any) -> Any:
    return module.kv_b_proj


def file_and_name(module: Any) -> tuple[str, str]:
    """Of the class that defines its `forward`."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner.__module__, owner.__name__


# Layers that are known to be linear. Any other runs on every token.
LINEAR_LAYERS = ("torch.nn.modules.linear", "Linear"), ("bitsandbytes.nn.modules", "Linear4bit")
LORA_LAYERS = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")
DORA = "DoraLinearVariant"


# ---- TRL's fused head. `check_trainer` refuses a release whose head takes other keywords.

FUSED_HEAD = "fused_lm_head"  # the keyword that switches it on
FUSED_HEAD_PER_LABEL = ("support_ids", "score_ids")
FUSED_HEAD_LABEL_MASK = "label_mask"  # among its results
FUSED_HEAD_BALANCING_LOSS_FILE = "transformers.models.mixtral.modeling_mixtral"  # it serves every model


# ---- Methods of the trainers that cpattn overrides. `check_trainer` refuses one that is gone or no longer called.

COUNT_LABELS = "_get_num_items_in_batch"
COUNT_INPUT_TOKENS = "_track_num_input_tokens"
PRECOMPUTE_REFERENCE = "_precompute_ref_logps"  # of `DPOTrainer` and `KTOTrainer`
PREPARE_INPUTS = "_prepare_inputs"  # in the trainers that sample, it may do so
SAMPLE_AND_SCORE = "_generate_and_score_completions"
SAMPLE = "_generate_single_turn"
SCORE = "_get_per_token_logps_and_entropies"
CALCULATE_REWARDS = "_calculate_rewards"
HIDDEN_STATES = "_get_last_hidden_state"
# A subclass that overrides one of these sees a batch on its way to the loss.
WAY_TO_THE_LOSS = "training_step", PREPARE_INPUTS, "_prepare_input", "compute_loss", "_compute_loss", SCORE
_WITH_REWARDS = PREPARE_INPUTS, SAMPLE_AND_SCORE, SAMPLE, SCORE, CALCULATE_REWARDS
_OVERRIDDEN_IN_TRL = {
    "DPOTrainer": (PRECOMPUTE_REFERENCE,),
    "KTOTrainer": (PRECOMPUTE_REFERENCE,),
    "GRPOTrainer": _WITH_REWARDS,
    "RLOOTrainer": _WITH_REWARDS,
    "DistillationTrainer": (PREPARE_INPUTS, SAMPLE_AND_SCORE, SAMPLE, HIDDEN_STATES),
}


def _names_in(code: CodeType) -> Iterator[str]:
    """Those of the attributes that it reads, and of its parameters, with those of the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from constant.co_varnames[: constant.co_argcount + constant.co_kwonlyargcount]
            yield from _names_in(constant)


def _is_called(bases: Iterable[type], name: str) -> bool:
    """Whether another method of these classes names it."""
    methods = (inspect.unwrap(each) for base in bases for key, each in vars(base).items() if key != name)
    return any(name in _names_in(each.__code__) for each in methods if inspect.isfunction(each))


def _is_from_trl(cls: type) -> bool:
    return cls.__module__.startswith("trl.")


def trl_names(trainer_class: type) -> list[str]:
    """Of TRL's classes among its bases, the nearest first."""
    return [each.__name__ for each in trainer_class.__mro__ if _is_from_trl(each)]


def is_from_trainers(cls: type) -> bool:
    return _is_from_trl(cls) or cls.__module__.startswith("transformers.")


def override_is_unused(trainer_class: type, name: str) -> NotImplementedError:
    package = "trl" if any(name in names for names in _OVERRIDDEN_IN_TRL.values()) else "transformers"
    return NotImplementedError(
        f"cpattn overrides {name}, which this {trainer_class.__name__} does not have or does not call, so the loss "
        f"would come out wrong; {cure(package)}"
    )


def check_trainer(trainer: Any, mixin: type, public_overrides: Iterable[str]) -> None:
    """A method that is overridden, but that the trainer no longer calls, would fail in silence."""
    classes = type(trainer).__mro__
    bases = classes[classes.index(mixin) + 1 :]
    names = [*public_overrides, COUNT_LABELS, COUNT_INPUT_TOKENS]
    names += [name for each in trl_names(type(trainer)) for name in _OVERRIDDEN_IN_TRL.get(each, ())]
    for name in names:
        if not hasattr(super(mixin, trainer), name) or not _is_called(bases, name):
            raise override_is_unused(bases[0], name)
    if trl_names(type(trainer)):
        make_head = getattr(resolve_name("trl.trainer.utils"), "add_fused_lm_head", None)
        keywords = set() if make_head is None else set(_names_in(inspect.unwrap(make_head).__code__))
        if not {FUSED_HEAD, *FUSED_HEAD_PER_LABEL} <= keywords:
            raise _missing("trl", "add_fused_lm_head")


# ---- The state and the functions of TRL's trainers that sample. If one is gone, its first use raises.

GATHERS = "gather", "gather_object"  # accelerate's, which TRL's files import by name
DIVERGENCE_FILE, DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
DIVERGENCE_PER_TOKEN = "student_hidden_states", "teacher_hidden_states", "completion_mask"


def trl_files(trainer_class: type) -> list[str]:
    return [each.__module__ for each in trainer_class.__mro__ if _is_from_trl(each)]


def check_divergence() -> None:
    function = getattr(resolve_name(DIVERGENCE_FILE), DIVERGENCE, None)
    parameters = set() if function is None else set(inspect.signature(function).parameters)
    if not {*DIVERGENCE_PER_TOKEN, "num_items_in_batch"} <= parameters:
        raise _missing("trl", DIVERGENCE)


def buffered_batches(trainer: Any) -> list[Any]:
    """The micro-batches into which the latest generation batch was split."""
    return trainer._buffered_inputs


def logged_samples(trainer: Any) -> dict[str, Any]:
    return trainer._logs


# ---- What TRL's trainers add up in `compute_loss`. Without these names, a step's earlier passes would count too.

_TALLIES = "_metrics", "_total_train_tokens"


def tallies_of(trainer: Any) -> dict[str, Any]:
    if trl_names(type(trainer)) and not all(name in vars(trainer) for name in _TALLIES):
        raise _missing("trl", " and ".join(_TALLIES))
    return {name: deepcopy(vars(trainer)[name]) for name in _TALLIES if name in vars(trainer)}


# ---- Tensor parallelism. An output layer of an unknown style gets the gathered hidden states.

GATHERS_ITS_RESULT = "colwise_gather_output"
SUMS_AFTER_EVERY_PASS = "replicated_with_grad_allreduce"  # over the ranks, with what earlier passes have left


def split_styles(model: Any) -> Mapping[str, str]:
    """How transformers has split its modules, by their names."""
    return model.tp_plan if (getattr(model, "tp_size", None) or 1) > 1 else {}


def forget_tensor_parallelism(trainer: Any) -> None:
    """TRL divides its count of tokens by this, which is wrong where the gathers take each batch once."""
    if "_tp_size" in vars(trainer):
        trainer._tp_size = 1


# ---- The batch that accelerate's loader has fetched ahead. Without it, planning waits for the batch's own step.


def batch_fetched_ahead(iterator: Any) -> Any:
    return inspect.getgeneratorlocals(iterator).get("next_batch") if inspect.isgenerator(iterator) else None


# ---- accelerate's record of its data loaders and models. `register_loader` refuses a release without it.


def is_prepared(loader: Any) -> bool:
    return getattr(loader, "_is_accelerate_prepared", False)


def forget_preparation(model: Any) -> None:
    vars(model).pop("_is_accelerate_prepared", None)


def register_loader(accelerator: Any, loader: Any) -> None:
    """So that `save_state` saves its sampler."""
    if not isinstance(getattr(accelerator, "_dataloaders", None), list):
        raise _missing("accelerate", "Accelerator._dataloaders")
    accelerator._dataloaders.append(loader)
