"""`DotProductAttention`: TransformerEngine's module of that name, on cpattn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import fp8
from ...cache.attend import attend as attend_over_cache
from ...cache.params import InferenceParams, store_of
from ...distributed import comm
from ...distributed.context import group_spec_of
from ...distributed.group_spec import INPUT_ERRORS
from ...distributed.sharding import Sharding, note_refusal, whole_batch
from ...ops import operators
from ...ops.call import Call, Encodings
from ...ops.execute import Results
from ...ops.prepare import Placement, jagged_mask, place, prepare
from ...sequence.jagged import Sides
from ...utils import checks
from ...utils.torch_state import untraced
from . import amax_history, batch, cache, masks, switches, tensors, traced
from .batch import MaskArgs, Split
from .groups import OnGroups

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def _check_other_arguments(fp8_output: bool, others: dict[str, Any]) -> None:
    """Those that are hints, or that only their default value is supported for."""
    if fp8_output and fp8.current_recipe() is None:
        raise NotImplementedError(
            "fp8_output needs attention in FP8. TransformerEngine's autocast has no effect on cpattn's module; "
            "enter cpattn.autocast inside it, with a recipe that has fp8_dpa=True."
        )
    for name, value in others.items():
        if name == "num_splits":
            checks.integer(name, 1 if value is None else value, least=0)
        elif name == "thd_attention_policy_dispatch":
            checks.one_of(name, value, ("auto", "grouped"))
        elif not name.startswith("score_mod") and name != "thd_attention_policies":
            raise TypeError(f"DotProductAttention.forward() got an unexpected keyword argument {name!r}")
        elif value is not None and value is not False:
            raise NotImplementedError(f"cpattn's DotProductAttention does not support {name}; leave it at its default")


def _softcap(softcap: float) -> float | None:
    """TransformerEngine says "no cap" with 0."""
    if not isinstance(softcap, float | int | Real) or not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or 0 for no cap; got {softcap!r}")
    return softcap or None


def _attend_flat(*arguments: Any) -> tuple[Tensor | None, ...]:
    """For `checkpoint`, which finds the tensors only among plain arguments."""
    return tuple(operators.attend(Call.unflatten(arguments)))


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The geometric slopes of the ALiBi paper. Heads beyond a power of two fall between the others."""
    power = 2 ** (heads.bit_length() - 1)
    index = torch.arange(heads, device=device, dtype=torch.float64)
    return 2 ** (-8 / power * torch.where(index < power, index + 1, index - power + 0.5))


class DotProductAttention(amax_history.AmaxHistory, OnGroups):
    """Attention with the constructor, `forward` and token order of TransformerEngine's module.

    Every mask type and option works under every `cp_comm_type`. docs/transformer-engine.md lists the differences.

    Args:
        num_attention_heads: The model's query heads, over all tensor-parallel ranks.
        kv_channels: The head size, or a pair for the keys and the values.
        num_gqa_groups: The model's key heads; by default as many as query heads.
        attention_dropout: The probability of dropping a weight in training.
        qkv_format: `"sbhd"`, `"bshd"` or `"thd"`: the order of sequence, batch, heads and dim; `t` is packed tokens.
        attn_mask_type: `"no_mask"`, `"padding"`, `"causal"`, `"padding_causal"`, `"causal_bottom_right"`,
            `"padding_causal_bottom_right"` or `"arbitrary"`.
        window_size: `(left, right)` keys around the diagonal, inclusive; -1 is unbounded.
        bottom_right_diagonal: Whether the diagonal ends at the last key. By default the mask type decides.
        sequence_parallel: If set, dropout does not use `get_rng_state_tracker`.
        tp_size: The tensor-parallel ranks, among which the heads are split.
        get_rng_state_tracker: Returns the tracker under which dropout draws its seed.
        tp_group: The tensor-parallel process group.
        layer_number: Names this layer in a KV cache.
        attention_type: `"self"` or `"cross"`.
        cp_group: As in `set_context_parallel_group`.
        cp_global_ranks: Likewise.
        cp_stream: Likewise.
        cp_comm_type: Likewise.
        softmax_scale: The factor on the scores; by default `dim ** -0.5`.
        softmax_type: `"vanilla"`, `"off-by-one"` for a sink of 0, or `"learnable"` for the parameter `softmax_offset`.
        return_max_logit: Also return each head's largest score.
        name: A label for the module.
        softcap: Scores become `softcap * tanh(score / softcap)`; 0 turns that off.

    Raises:
        ValueError: If a name is unknown, or the head counts and `tp_size` do not divide each other.
    """

    softcap = 0.0  # for modules that were pickled in format 1

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: torch.cuda.Stream | None = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        heads = checks.integer("num_attention_heads", num_attention_heads, least=1)
        self.num_attention_heads = heads
        self.num_gqa_groups = checks.integer(
            "num_gqa_groups", heads if num_gqa_groups is None else num_gqa_groups, least=1
        )
        widths = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        self.qk_dim, self.v_dim = (checks.integer("kv_channels", width, least=1) for width in widths)
        self.tp_size = checks.integer("tp_size", tp_size, least=1)
        if tp_group is not None and tp_size == 1:
            _, self.tp_size = comm.rank_and_size(tp_group)
        if heads % self.num_gqa_groups or self.num_gqa_groups % self.tp_size:
            raise ValueError(
                f"tp_size={self.tp_size} must divide num_gqa_groups={self.num_gqa_groups}, "
                f"and that must divide num_attention_heads={heads}"
            )
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout must be at least 0 and below 1, got {attention_dropout}")
        tensors.formats(qkv_format)  # for its check
        self.qkv_format = qkv_format
        self.attn_mask_type = masks.mask_type(attn_mask_type)
        masks.edges(self.attn_mask_type, window_size, bottom_right_diagonal)  # likewise
        _softcap(softcap)  # likewise
        self.softcap = softcap
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.attention_dropout = attention_dropout
        self.softmax_scale = softmax_scale
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.attention_type = checks.one_of("attention_type", attention_type, ("self", "cross"))
        self.softmax_type = checks.one_of("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.layer_number = layer_number
        self.return_max_logit = return_max_logit
        self.name = name
        self.softmax_offset: nn.Parameter | None = None
        if softmax_type == "learnable":
            # TransformerEngine's is born on the GPU, and its users never move it.
            device = "cuda" if torch.cuda.is_available() and torch.get_default_device().type == "cpu" else None
            self.softmax_offset = nn.Parameter(torch.zeros(heads // self.tp_size, device=device))
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def extra_repr(self) -> str:
        heads = f"{self.num_attention_heads}/{self.num_gqa_groups} heads of {self.qk_dim}/{self.v_dim}"
        return f"{heads}, {self.qkv_format}, {self.attn_mask_type}, cp={self._cp}"

    def _note_refusal(self, error: Exception, sharding: Sharding | None) -> None:
        note_refusal(sharding, error)
        if self._cp is not None:
            group_spec_of(self._cp).note_refusal(error)

    def _batch_first(
        self, layers: tensors.Layers, qkv_format: str, interleave_dim: int
    ) -> tuple[tuple[Tensor, Tensor, Tensor], str, Sides | None]:
        """`q`, `k` and `v` as `[batch, seq, heads, dim]`, the queries' format, and the rows of jagged input."""
        form, kv_form = tensors.formats(qkv_format)
        layers, sides = tensors.unwrap_jagged(layers)
        q, k, v = tensors.unpack(layers, interleave_dim)
        if sides is not None:
            form = kv_form = "thd"
        heads, kv_heads = self.num_attention_heads // self.tp_size, self.num_gqa_groups // self.tp_size
        q = tensors.batch_first("query_layer", q, form, heads, self.qk_dim)
        k = tensors.batch_first("key_layer", k, kv_form, kv_heads, self.qk_dim)
        v = tensors.batch_first("value_layer", v, kv_form, kv_heads, self.v_dim)
        return (q, k, v), form, sides

    def _bias(self, kind: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor) -> dict[str, Any]:
        checks.one_of("core_attention_bias_type", kind, _BIAS_TYPES)
        if (bias is not None) != kind.endswith("scale_bias"):
            raise ValueError(
                f"core_attention_bias goes with pre_scale_bias and post_scale_bias, and only them; got {kind!r}"
            )
        if slopes is not None and kind != "alibi":
            raise ValueError(f"alibi_slopes needs core_attention_bias_type='alibi', not {kind!r}")
        if kind == "alibi" and slopes is None:
            if not self._knows_its_heads:
                raise ValueError("ALiBi's default slopes depend on which heads are here; pass tp_group or alibi_slopes")
            own_heads = slice(self._first_head, self._first_head + q.shape[-2])
            slopes = _alibi_slopes(self.num_attention_heads, q.device)[own_heads]
        if bias is not None and kind == "pre_scale_bias":
            scale = self.qk_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
            bias = bias.to(torch.promote_types(bias.dtype, torch.float32)) * scale
        return {"bias": bias, "alibi_slopes": slopes}

    def _split(self, x: Tensor, sharding: Sharding | None) -> Split:
        if self._cp is None:
            return Split(group_spec=None, ranks=1, local_len=x.shape[1], given=sharding)
        return Split(group_spec_of(self._cp), self._cp.size, x.shape[1], sharding, self._is_contiguous)

    def _describe(
        self,
        args: MaskArgs,
        q: Tensor,
        k: Tensor,
        sides: Sides | None,
        sharding: Sharding | None,
        kv_sharding: Sharding | None,
    ) -> tuple[Placement, Tensor | None, Tensor | None]:
        """The mask and shardings, then `visible` and the padded queries, for what the mask cannot express."""
        if sides is not None:
            if sharding is None and self._split(q, None).ranks > 1:
                raise ValueError("under context parallelism jagged input needs sharding=, the one that cut it")
            mask = jagged_mask(args.edges(), sides, sharding, kv_sharding)
            return place(mask, sharding, kv_sharding), None, None
        if torch.compiler.is_compiling():
            placement, visible = traced.describe(args, self._cp, self._is_contiguous, q, k, sharding, kv_sharding)
            return placement, visible, None
        described = batch.describe(args, self._split(q, sharding), self._split(k, kv_sharding or sharding), len(q))
        placement = place(described.mask, described.sharding, described.kv_sharding)
        return placement, described.visible, described.hidden_queries

    def _is_deterministic(self) -> bool:
        """For a subclass that has a switch of its own."""
        return False

    def _sinks(self, q: Tensor) -> Tensor | None:
        if self.softmax_type == "vanilla":
            return None
        return q.new_zeros(q.shape[-2]) if self.softmax_offset is None else self.softmax_offset.to(q.device)

    def _dropout_seed(self, device: torch.device) -> Tensor:
        tracker = None if self.sequence_parallel else self.get_rng_state_tracker
        with nullcontext() if tracker is None else tracker().fork():
            return torch.randint(2**62, (), device=device)

    def _prepare(
        self, q: Tensor, k: Tensor, v: Tensor, placement: Placement, bf16_backward: bool = False, **options: Any
    ) -> Call:
        dropout_p = self.attention_dropout if self.training else 0.0
        environment = switches.read()
        return prepare(
            q,
            k,
            v,
            placement,
            scale=self.softmax_scale,
            dropout_p=dropout_p,
            seed=self._dropout_seed(q.device) if dropout_p else None,
            sinks=self._sinks(q),
            return_max_logit=self.return_max_logit,
            has_history=True,
            first_head=self._first_head,
            switched_off=environment.backends_off,
            deterministic=environment.deterministic or self._is_deterministic(),
            fp8_backward=environment.fp8_backward and not bf16_backward,
            **options,
        )

    def _attend(self, call: Call, recompute: bool) -> tuple[Tensor, Tensor | None]:
        recipe = fp8.current_recipe()
        if isinstance(recipe, fp8.DelayedScaling):
            call = call.with_inputs(amax=amax_history.delayed_amax(self, recipe, call.inputs.q.device))
        if recompute:
            results = Results(*checkpoint(_attend_flat, *call.flatten(), use_reentrant=False))
        else:
            results = operators.attend(call)
        if isinstance(recipe, fp8.DelayedScaling) and results.amaxes is not None:
            _, seen = results.amaxes
            amax_history.remember(self, recipe, seen)
        return results.out, results.max_logit

    @untraced
    def _attend_over_cache(
        self,
        inference_params: InferenceParams,
        args: MaskArgs,
        qkv: list[Tensor],
        sides: Sides | None,
        sharding: Sharding | None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        checks.instance("inference_params", inference_params, InferenceParams, "Import it from cpattn.")
        q, k, v = qkv
        are_same_tokens = q.shape[:2] == k.shape[:2] and (sides is None or sides.queries.is_like(sides.keys))
        if not are_same_tokens:
            raise ValueError("with inference_params, pass the queries, keys and values of the new tokens only")
        encoded_mask = place(cache.edges(args), sharding, None).encodings.mask
        batch_size, local_len, _, _ = q.shape
        if batch_size != 1:
            q, k, v = (x.flatten(0, 1) for x in qkv)
        call = self._prepare(q, k, v, Placement(Encodings(encoded_mask)), **options)
        if call.inputs.bias is not None or call.options.dropout_p or call.options.fp8:
            raise ValueError("inference_params takes no core_attention_bias, dropout or FP8; call eval() for dropout")

        ragged = None if sides is None else sides.queries
        if ragged is not None and sharding is not None:
            ragged = whole_batch(sharding, "query_layer", ragged)
        store, split = store_of(inference_params), cache.resolved(self._split(qkv[0], sharding))
        arriving = cache.arriving(store.step, args, split, batch_size, ragged)
        layer_number = 1 if self.layer_number is None else self.layer_number
        out, max_logit = attend_over_cache(store, layer_number, call, arriving, split.group_spec, split.ranks)
        if batch_size != 1:
            out = out[0].unflatten(0, (batch_size, local_len))
        return out, max_logit

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        *,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        sharding: Sharding | None = None,
        kv_sharding: Sharding | None = None,
        softcap: float | None = None,
        bf16_backward: bool | None = None,
        **unsupported: Any,
    ) -> Any:
        """Attend on this rank's tokens. An argument that is named like one of the constructor overrides it.

        Args:
            query_layer: `[s, b, h, d]`, `[b, s, h, d]` or `[t, h, d]`. Jagged input is `[b, j, h, d]` in any format.
            key_layer: Likewise, with the key heads.
            value_layer: Likewise.
            attention_mask: Boolean; True hides. For padding `[b, 1, 1, whole s]`, or a pair in cross attention. For
                `"arbitrary"` it broadcasts to `[b, h, queries, all keys]`.
            cu_seqlens_q: `[b + 1]`, the running sum of the whole sequences' lengths.
            cu_seqlens_kv: The same for the keys.
            cu_seqlens_q_padded: Where each sequence starts, if padding lies between them.
            cu_seqlens_kv_padded: The same for the keys.
            max_seqlen_q: A hint that the result never depends on. Lengths and gaps are read from the offsets.
            max_seqlen_kv: Likewise.
            checkpoint_core_attention: Recompute the result in backward.
            core_attention_bias_type: `"no_bias"`, `"pre_scale_bias"`, `"post_scale_bias"` or `"alibi"`.
            core_attention_bias: It broadcasts to `[b, h, local queries, all keys]`.
            alibi_slopes: `[h]` or `[b, h]`; by default ALiBi's own.
            fast_zero_fill: A hint. Padding always gives zero.
            inference_params: A KV cache.
            pad_between_seqs: A hint.
            fp8_output: The result is an ordinary tensor either way.
            qkv_layer: Queries, keys and values in one tensor, in place of the first three arguments.
            kv_layer: Keys and values in one tensor.
            qkv_interleave_dim: The axis along which those are stacked.
            sharding: Replaces the module's group and Megatron's order for this call.
            kv_sharding: The same for the keys, in cross attention.
            bf16_backward: Keep the backward pass out of FP8.
            **unsupported: TransformerEngine's other keywords. `num_splits` is a hint; the rest are refused when set.

        Returns:
            `[s, b, h * d_v]`, `[b, s, h * d_v]`, `[t, h * d_v]` or `[b, j, h * d_v]`; with `return_max_logit`, that
            and `[h]`.

        Raises:
            ValueError: If the arguments do not fit together, or the ranks disagree on the call.
        """
        try:
            _check_other_arguments(fp8_output, unsupported)
            layers = tensors.Layers(query_layer, key_layer, value_layer, qkv_layer, kv_layer)
            (q, k, v), form, sides = self._batch_first(layers, qkv_format or self.qkv_format, qkv_interleave_dim)
            is_self_attention = self.attention_type == "self" and q.shape[1] == k.shape[1]
            if cu_seqlens_kv_padded is None and form == "thd" and is_self_attention:
                cu_seqlens_kv_padded = cu_seqlens_q_padded
            args = MaskArgs(
                form=form,
                kind=masks.mask_type(attn_mask_type or self.attn_mask_type),
                window=self.window_size if window_size is None else window_size,
                bottom_right=self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
                attention_mask=attention_mask,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_q_padded=cu_seqlens_q_padded,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            )
            options = self._bias(core_attention_bias_type, core_attention_bias, alibi_slopes, q)
            options["softcap"] = _softcap(self.softcap if softcap is None else softcap)
            if sides is not None:
                batch.refuse_beside_jagged(args, core_attention_bias)

            if inference_params is not None:
                if kv_sharding is not None or checkpoint_core_attention:
                    raise ValueError("kv_sharding and checkpoint_core_attention have no meaning with inference_params")
                out, max_logit = self._attend_over_cache(inference_params, args, [q, k, v], sides, sharding, **options)
            else:
                placement, visible, hidden_queries = self._describe(args, q, k, sides, sharding, kv_sharding)
                call = self._prepare(q, k, v, placement, bool(bf16_backward), visible=visible, **options)
                out, max_logit = self._attend(call, recompute=checkpoint_core_attention)
                if hidden_queries is not None:
                    out = out.masked_fill(hidden_queries, 0)
        except INPUT_ERRORS as error:
            self._note_refusal(error, sharding)
            raise
        out = tensors.in_format(out, form)
        if sides is not None:
            out = sides.queries.wrap(out)
        return (out, max_logit) if self.return_max_logit else out
