"""What follows from a call's shapes and options alone. It is worked out once, so that a warm call does little."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch

from cpattn_kernels.dispatch import dispatcher
from cpattn_kernels.kernel import DIRECTIONS, Backend, HeadCounts, Request
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.scores import Scores

from ..planning.blocks import CACHED_PLANS, local_block
from ..planning.problem import Latent, Problem
from ..sequence import geometry
from ..sequence.layout import Layout
from ..sequence.mask import Mask
from ..strategies.base import Local, Strategy
from ..strategies.latent import ExpandsFirst
from ..utils.encoding import decode
from . import work
from .call import Call, Options


class Signature(NamedTuple):
    """A call without the values in its tensors."""

    options: Options
    mask: Mask
    layout: Layout | None  # `None` without a sharding
    kv_layout: Layout | None
    q_shape: torch.Size
    v_shape: torch.Size  # after a latent's expansion
    latent: Latent | None
    dtype: torch.dtype
    device: torch.device
    has_alibi: bool
    has_bias: bool
    has_visible: bool
    deterministic: bool


class Setup:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.mask = signature.mask
        self.device_type = signature.device.type
        self.q_len = signature.q_shape[1] if signature.layout is None else signature.layout.seq_len
        self.kv_len = signature.v_shape[1] if signature.kv_layout is None else signature.kv_layout.seq_len
        self.is_distributed = signature.layout is not None and signature.layout.ranks > 1
        options = signature.options
        per_pair = signature.has_bias or signature.has_visible
        per_head = signature.has_alibi or options.return_max_logit or signature.latent is not None
        self.has_tensor_options = per_pair or per_head or options.dropout_p > 0
        self._requests = self._make_requests()
        self._backends: dict[tuple[str, frozenset[HeadCounts]], Backend] = {}  # where the choice is final
        self._shapes = signature.q_shape, signature.v_shape, self.q_len, self.kv_len, signature.dtype

    def _make_requests(self) -> dict[str, Request]:
        signature = self.signature
        batch, _, heads, qk_dim = signature.q_shape
        _, _, kv_heads, v_dim = signature.v_shape
        plain = Request(signature.device, signature.dtype, qk_dim, v_dim)
        plain = plain._replace(groups=(heads // kv_heads,), softcap=signature.options.softcap)
        masked = work.for_mask(plain, self.mask, batch, self.q_len, self.kv_len)
        return {
            direction: masked._replace(features=masked.features | self._features(direction), direction=direction)
            for direction in DIRECTIONS
        }

    def _features(self, direction: str) -> frozenset[str]:
        signature, options = self.signature, self.signature.options
        wanted = {
            "softcap": options.softcap is not None,
            "alibi": signature.has_alibi,
            "bias": signature.has_bias,
            "visible": signature.has_visible,
            "dropout": options.dropout_p > 0,
            "fp8": options.fp8 is not None if direction == "forward" else options.fp8_backward,
            "scale <= 0": options.scale <= 0,
            "determinism": signature.deterministic,
        }
        if direction == "forward":
            wanted["max logit"] = options.return_max_logit
        else:
            wanted["bias gradient"] = options.bias_grad
            wanted["lse gradient"] = options.return_lse
            wanted["deterministic backward"] = signature.deterministic
            wanted["deterministic bias gradient"] = signature.deterministic and options.bias_grad
        return frozenset(name for name, is_wanted in wanted.items() if is_wanted)

    def request(self, direction: str) -> Request:
        return self._requests[direction]

    @cached_property
    def request_for_both(self) -> Request:
        """What one backend needs to serve forward and backward."""
        forward, backward = self._requests["forward"], self._requests["backward"]
        return forward._replace(features=forward.features | backward.features)

    def check_named_backends(self) -> None:
        """Refuse a call that the named backend, or those that are switched on, cannot run in either direction."""
        forced, switched_off = self.signature.options.backend, self.signature.options.switched_off
        if forced is not None or switched_off:
            dispatcher.choose(self.request_for_both, forced, switched_off)

    def backend(self, direction: str, calls: frozenset[HeadCounts]) -> Backend:
        """For kernel calls with these numbers of heads."""
        if (direction, calls) in self._backends:
            return self._backends[direction, calls]
        forced, switched_off = self.signature.options.backend, self.signature.options.switched_off
        groups = sorted({heads // kv_heads for heads, kv_heads in calls})
        request = self._requests[direction]._replace(groups=tuple(groups))
        preferred = dispatcher.for_calls(request, calls, forced, switched_off)
        if preferred.plans_each_shape:
            return dispatcher.choose_for_shape(request, self._shapes, forced, switched_off)
        self._backends[direction, calls] = preferred
        return preferred

    @cached_property
    def plain_scores(self) -> Scores:
        """Without the options that are tensors."""
        options = self.signature.options
        return Scores(options.scale, options.softcap, dropout_p=options.dropout_p, first_head=options.first_head)

    @cached_property
    def local(self) -> Strategy:
        """The strategy of a call that is not distributed."""
        geometry.check_batch(self.mask, self.signature.q_shape[0])
        local = Local(local_block(self.mask, self.q_len, self.kv_len))
        return local if self.signature.latent is None else ExpandsFirst(local)

    @cached_property
    def problem(self) -> Problem:
        """Of a distributed call."""
        signature = self.signature
        assert signature.layout is not None and signature.kv_layout is not None
        batch, _, heads, qk_dim = signature.q_shape
        geometry.check_batch(self.mask, batch)
        geometry.bands(self.mask, self.q_len, self.kv_len)  # for its checks
        return Problem(
            mask=self.mask,
            layout=signature.layout,
            kv_layout=signature.kv_layout,
            batch=batch,
            heads=heads,
            kv_heads=signature.v_shape[2] if signature.latent is None else 1,
            qk_dim=qk_dim,
            v_dim=signature.v_shape[3],
            element_size=signature.dtype.itemsize,
            device_type=signature.device.type,
            dense_options=signature.has_bias or signature.has_visible,
            latent=signature.latent,
        )


_setup = cached(CACHED_PLANS)(Setup)


def setup_of(call: Call) -> Setup:
    inputs, encodings = call.inputs, call.encodings
    q, up = inputs.q, inputs.up
    signature = Signature(
        options=call.options,
        mask=call.decoded_mask(),
        layout=None if encodings.layout is None else decode(Layout, encodings.layout),
        kv_layout=None if encodings.kv_layout is None else decode(Layout, encodings.kv_layout),
        q_shape=q.shape,
        v_shape=inputs.expanded_v_shape(),
        latent=None if up is None else Latent(up.shape[2], inputs.k.shape[3] + inputs.v.shape[3] - up.shape[2]),
        dtype=q.dtype,
        device=q.device,
        has_alibi=inputs.slopes is not None,
        has_bias=inputs.bias is not None,
        has_visible=inputs.visible is not None,
        deterministic=call.options.deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    return _setup(signature)


def with_current_determinism(setup: Setup) -> Setup:
    """For backward, since the switch may have changed after forward."""
    deterministic = setup.signature.options.deterministic or torch.are_deterministic_algorithms_enabled()
    if deterministic == setup.signature.deterministic:
        return setup
    return _setup(setup.signature._replace(deterministic=deterministic))
