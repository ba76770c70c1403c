"""What `torch.nn.MultiheadAttention` does around attention, up to its output projection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import dropout, linear


class Multihead(NamedTuple):
    heads: int
    packed_weight: Tensor | None  # that of queries, keys and values together
    weights: tuple[Any, Any, Any]  # in its place, where their widths differ
    packed_bias: Tensor | None
    learned_key: Tensor | None
    learned_value: Tensor | None
    has_zero_key: bool
    dropout_p: float

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if query is key is value and self.packed_weight is not None:
            parts = list(linear(query, self.packed_weight, self.packed_bias).chunk(3, -1))
        else:
            weights = self.weights if self.packed_weight is None else self.packed_weight.chunk(3)
            biases = [None] * 3 if self.packed_bias is None else self.packed_bias.chunk(3)
            parts = list(map(linear, (query, key, value), weights, biases))
        return [x.unflatten(-1, (self.heads, -1)) for x in parts]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Callable[..., Any]) -> Tensor:
        """On `[batch, seq, width]` or `[tokens, width]`. `attention` is cpattn's, with its mask and sharding."""
        q, k, v = self._project(query, key, value)
        sinks = q.new_zeros(self.heads) if self.has_zero_key else None  # a key of zeros is a sink
        if self.learned_key is None or self.learned_value is None:
            return attention(q, k, v, dropout_p=self.dropout_p, sinks=sinks).flatten(-2)
        # The learned key is in no row of the batch, so it is merged in afterwards.
        out, lse = attention(q, k, v, dropout_p=self.dropout_p, sinks=sinks, return_lse=True)
        extra_k, extra_v = (x.view(self.heads, -1) for x in (self.learned_key, self.learned_value))
        score = (q * extra_k).sum(-1) * q.shape[-1] ** -0.5
        weight = (score - lse.mT).sigmoid().unsqueeze(-1)
        merged = out * (1 - weight) + dropout(weight, self.dropout_p) * extra_v
        return merged.to(out.dtype).flatten(-2)
