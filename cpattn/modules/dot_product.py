"""`DotProductAttention`: TransformerEngine's module of that name, on cpattn."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import checks, comm, fp8, jagged, operators
from ..arguments import Placement, mask_over_rows, place, prepare
from ..cache.attend import attend as attend_over_cache
from ..cache.params import InferenceParams
from ..call import Call, Encodings
from ..context import ContextParallel
from ..encoding import untraced
from ..execute import Results
from ..sharding import Sharding
from . import te_batch, te_cache, te_masks, te_traced
from .amax_history import AmaxHistory
from .te_batch import Split, Stated

_SWITCHES = {
    "NVTE_FLASH_ATTN": "flash_attn_3 flash_attn_4 flash_attn_2 torch_flash",
    "NVTE_FUSED_ATTN": "hopper cudnn triton cpu",
    "NVTE_UNFUSED_ATTN": "unfused tiled",
}
_Rows = tuple[jagged.Ragged, jagged.Ragged] | None  # of jagged queries and keys
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def _refuse_unsupported(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not name.startswith("score_mod") and name not in ("fp8_output", "bf16_backward", "num_splits"):
            raise TypeError(f"DotProductAttention.forward() got an unexpected keyword argument {name!r}")
        if value is not None and value is not False and not (name == "num_splits" and value == 1):
            raise NotImplementedError(f"cpattn's DotProductAttention does not support {name}; leave it at its default")


def _attend_flat(*arguments: Any) -> tuple[Tensor | None, ...]:
    """For `checkpoint`, which finds the tensors only among plain arguments."""
    return tuple(operators.attend(Call.unflatten(arguments)))


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The geometric slopes of the ALiBi paper. Heads beyond a power of two fall between the others."""
    power = 2 ** (heads.bit_length() - 1)
    index = torch.arange(heads, device=device, dtype=torch.float64)
    return 2 ** (-8 / power * torch.where(index < power, index + 1, index - power + 0.5))


class DotProductAttention(AmaxHistory):
    """Attention with the constructor, `forward` and token order of TransformerEngine's module.

    Every mask type and option works under every `cp_comm_type`. docs/transformer-engine.md lists the
    arguments and the differences.
    """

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
    ) -> None:
        super().__init__()
        self.num_attention_heads = heads = checks.integer("num_attention_heads", num_attention_heads, least=1)
        self.num_gqa_groups = heads if num_gqa_groups is None else checks.integer("num_gqa_groups", num_gqa_groups, 1)
        widths = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        self.qk_dim, self.v_dim = (checks.integer("kv_channels", width, least=1) for width in widths)
        self.tp_size = checks.integer("tp_size", tp_size, least=1)
        if tp_group is not None and tp_size == 1:
            self.tp_size = comm.rank_and_size(tp_group)[1]
        if heads % self.num_gqa_groups or self.num_gqa_groups % self.tp_size:
            raise ValueError(
                f"tp_size={self.tp_size} must divide num_gqa_groups={self.num_gqa_groups}, "
                f"and that must divide num_attention_heads={heads}"
            )
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout must be at least 0 and below 1, got {attention_dropout}")
        te_batch.formats(qkv_format)
        self.qkv_format, self.attn_mask_type = qkv_format, te_masks.mask_type(attn_mask_type)
        te_masks.edges(self.attn_mask_type, window_size, bottom_right_diagonal)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.sequence_parallel, self.get_rng_state_tracker = sequence_parallel, get_rng_state_tracker
        self.attention_type = checks.one_of("attention_type", attention_type, ("self", "cross"))
        self.softmax_type = checks.one_of("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.layer_number, self.return_max_logit, self.name = layer_number, return_max_logit, name
        self.softmax_offset: nn.Parameter | None = None
        if softmax_type == "learnable":
            # TransformerEngine's is born on the GPU, and its users never move it.
            device = "cuda" if torch.cuda.is_available() and torch.get_default_device().type == "cpu" else None
            self.softmax_offset = nn.Parameter(torch.zeros(heads // self.tp_size, device=device))
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """The group tells which of the model's heads are here, for dropout and ALiBi's default slopes."""
        rank, size = (0, self.tp_size) if tp_group is None else comm.rank_and_size(tp_group)
        if size != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but tp_size is {self.tp_size}")
        self._first_head = rank * self.num_attention_heads // size
        self._knows_its_heads = size == 1 or tp_group is not None

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """`cp_group` is a group, `[a2a_group, p2p_group]`, or `None` to turn context parallelism off.

        Transfers overlap compute on NCCL's own stream, so nothing is queued on `cp_stream`.
        """
        self._cp = None
        checks.one_of("cp_comm_type", cp_comm_type, ("p2p", "all_gather", "a2a", "a2a+p2p", "auto"))
        if cp_stream is not None and not isinstance(cp_stream, torch.Stream):
            raise TypeError(f"cp_stream must be a stream or None, got {cp_stream!r}")
        if cp_group is None:
            return
        if isinstance(cp_group, list | tuple) and len(cp_group) == 1:
            (cp_group,) = cp_group
        if cp_comm_type == "a2a+p2p" and not isinstance(cp_group, list | tuple):
            raise ValueError("cp_comm_type='a2a+p2p' needs cp_group=[a2a_group, p2p_group]")
        cp = ContextParallel(cp_group, cp_comm_type)
        if cp_global_ranks is not None and list(cp_global_ranks)[cp.rank :: cp.size] != [comm.own_global_rank()]:
            raise ValueError(f"cp_global_ranks={cp_global_ranks} must list the {cp.size} ranks of cp_group, in order")
        self._cp = cp

    def extra_repr(self) -> str:
        heads = f"{self.num_attention_heads}/{self.num_gqa_groups} heads of {self.qk_dim}/{self.v_dim}"
        return f"{heads}, {self.qkv_format}, {self.attn_mask_type}, cp={self._cp}"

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
            slopes = _alibi_slopes(self.num_attention_heads, q.device)[self._first_head :][: q.shape[2]]
        if bias is not None and kind == "pre_scale_bias":
            scale = self.qk_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
            bias = bias.to(torch.promote_types(bias.dtype, torch.float32)) * scale
        return {"bias": bias, "alibi_slopes": slopes}

    def _split(self, x: Tensor, sharding: Sharding | None) -> Split:
        team, ranks = (None, 1) if self._cp is None else (self._cp._team, self._cp.size)
        return Split(team, ranks, x.shape[1], sharding)

    def _describe(
        self, stated: Stated, q: Tensor, k: Tensor, rows: _Rows, sharding: Sharding | None, kv_sharding: Sharding | None
    ) -> tuple[Placement, Tensor | None, Tensor | None]:
        """The mask and shardings, then `visible` and the padded queries, for what the mask cannot express."""
        if rows is not None:
            if sharding is None and self._split(q, None).ranks > 1:
                raise ValueError("under context parallelism jagged input needs sharding=, the one that cut it")
            edges = te_masks.edges(stated.kind, stated.window, stated.bottom_right)
            return place(mask_over_rows(edges, *rows, sharding, kv_sharding), sharding, kv_sharding), None, None
        if torch.compiler.is_compiling():
            return *te_traced.describe(stated, self._cp, q, k, sharding, kv_sharding), None
        splits = self._split(q, sharding), self._split(k, kv_sharding or sharding)
        batch = te_batch.describe(stated, splits, len(q))
        return place(*batch[:3]), batch.visible, batch.hidden_queries

    def _prepare(self, q: Tensor, k: Tensor, v: Tensor, placement: Placement, **options: Any) -> Call:
        if self.softmax_type != "vanilla":
            options["sinks"] = (
                q.new_zeros(q.shape[2]) if self.softmax_offset is None else self.softmax_offset.to(q.device)
            )
        if self.training and self.attention_dropout:
            tracker = None if self.sequence_parallel else self.get_rng_state_tracker
            with nullcontext() if tracker is None else tracker().fork():
                options |= {"dropout_p": self.attention_dropout, "seed": torch.randint(2**62, (), device=q.device)}
        options |= {"scale": self.softmax_scale, "return_max_logit": self.return_max_logit, "has_history": True}
        switched_off = " ".join([names for switch, names in _SWITCHES.items() if os.environ.get(switch) == "0"])
        return prepare(q, k, v, placement, first_head=self._first_head, switched_off=switched_off, **options)

    def _attend(self, call: Call, recompute: bool) -> tuple[Tensor, Tensor | None]:
        recipe = fp8.current_recipe()
        if isinstance(recipe, fp8.DelayedScaling):
            call = call.with_inputs(amax=self._delayed_amax(recipe, call.inputs.q.device))
        if recompute:
            results = Results(*checkpoint(_attend_flat, *call.flatten(), use_reentrant=False))
        else:
            results = operators.attend(call)
        if isinstance(recipe, fp8.DelayedScaling) and results.amaxes is not None:
            self._remember(recipe, results.amaxes[1])
        return results.out, results.max_logit

    @untraced
    def _attend_over_cache(
        self, cache: InferenceParams, stated: Stated, qkv: list[Tensor], rows: _Rows, sharding: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        checks.instance("inference_params", cache, InferenceParams, "Import it from cpattn.")
        q, k, v = qkv
        if q.shape[:2] != k.shape[:2] or (rows is not None and (rows[0].spans != rows[1].spans).any()):
            raise ValueError("with inference_params, pass the queries, keys and values of the new tokens only")
        placement = Placement(Encodings(place(te_cache.edges(stated), sharding, None).encodings.mask))
        batch, length, _, _ = q.shape
        if batch != 1:
            q, k, v = (x.flatten(0, 1) for x in qkv)
        call = self._prepare(q, k, v, placement, **options)
        if call.inputs.bias is not None or call.options.dropout_p or call.options.fp8:
            raise ValueError("inference_params takes no core_attention_bias, dropout or FP8; call eval() for dropout")
        whole = rows and (sharding._jagged.whole("query_layer", rows[0]) if sharding else rows[0])
        split = te_cache.resolved(self._split(qkv[0], sharding))
        arriving = te_cache.arriving(cache._current(), stated, split, batch, whole)
        number = 1 if self.layer_number is None else self.layer_number
        out, max_logit = attend_over_cache(cache, number, call, arriving, split.team, split.ranks)
        return out if batch == 1 else out[0].unflatten(0, (batch, length)), max_logit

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
        **unsupported: Any,
    ) -> Any:
        """`[s, b, h * d_v]`, `[b, s, h * d_v]` or `[t, h * d_v]`; with `return_max_logit`, that and `[h]`.

        Jagged input is `[b, j, h, d]` whatever the format, and gives `[b, j, h * d_v]`.
        `sharding` and `kv_sharding` replace the module's group and Megatron's order for this call.
        `max_seqlen_*`, `pad_between_seqs` and `fast_zero_fill` are hints that the result never depends on:
        lengths and gaps are read from the offsets, and padding always gives zero.
        """
        _refuse_unsupported(fp8_output=fp8_output, **unsupported)
        form, kv_form = te_batch.formats(qkv_format or self.qkv_format)
        layers, rows = te_batch.unwrap_jagged(query_layer, key_layer, value_layer, qkv_layer, kv_layer)
        q, k, v = te_batch.unpack(layers, qkv_interleave_dim)
        if rows is not None:
            form = kv_form = "thd"
        heads, kv_heads = self.num_attention_heads // self.tp_size, self.num_gqa_groups // self.tp_size
        q = te_batch.batch_first("query_layer", q, form, heads, self.qk_dim)
        k = te_batch.batch_first("key_layer", k, kv_form, kv_heads, self.qk_dim)
        v = te_batch.batch_first("value_layer", v, kv_form, kv_heads, self.v_dim)

        kind = te_masks.mask_type(attn_mask_type or self.attn_mask_type)
        window = self.window_size if window_size is None else window_size
        bottom_right = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        if cu_seqlens_kv_padded is None and self.attention_type == "self" and q.shape[1] == k.shape[1]:
            cu_seqlens_kv_padded = cu_seqlens_q_padded
        offsets = (cu_seqlens_q, cu_seqlens_kv), (cu_seqlens_q_padded, cu_seqlens_kv_padded)
        stated = Stated(form, kind, window, bottom_right, attention_mask, *offsets)
        options = self._bias(core_attention_bias_type, core_attention_bias, alibi_slopes, q)
        if rows is not None:
            te_batch.refuse_beside_jagged(stated, core_attention_bias)
        if inference_params is not None:
            if kv_sharding is not None or checkpoint_core_attention:
                raise ValueError("kv_sharding and checkpoint_core_attention have no meaning with inference_params")
            out, max_logit = self._attend_over_cache(inference_params, stated, [q, k, v], rows, sharding, **options)
        else:
            placement, options["visible"], hidden = self._describe(stated, q, k, rows, sharding, kv_sharding)
            out, max_logit = self._attend(self._prepare(q, k, v, placement, **options), checkpoint_core_attention)
            out = out if hidden is None else out.masked_fill(hidden, 0)
        out = out.squeeze(0) if form == "thd" else out.transpose(0, 1).contiguous() if form == "sbhd" else out
        out = out.flatten(-2) if rows is None else rows[0].wrap(out.flatten(-2))
        return (out, max_logit) if self.return_max_logit else out
