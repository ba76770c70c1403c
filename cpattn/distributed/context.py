"""`ContextParallel`: the ranks that share a sequence, and how they work together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..planning.call_plan import PlannedAhead, PlanRequest
from ..planning.hardware.machine import Cluster, of_nodes
from ..planning.hardware.topology import this_node
from ..planning.problem import STRATEGIES, Latent, Problem
from ..sequence import jagged
from ..sequence.geometry import check_batch, documents
from ..sequence.layout import Layout, by_name, runs_of
from ..sequence.mask import Mask
from ..utils import checks, limits
from ..utils.torch_state import untraced
from . import comm, shutdown
from .group_spec import GroupSpec, counts_refusals
from .sharding import Sharding, state_of

sizes_made: Counter[int] = Counter()  # how many `ContextParallel`s of each size this process has made


class ContextParallel:
    """The ranks that share a sequence. Make one per job; making it communicates nothing.

    Args:
        group: A process group, a 1-D `DeviceMesh`, or `[a2a_group, p2p_group]`. `None` is the world, or a
            single rank when `torch.distributed` is not initialised. Use NCCL for CUDA tensors, and gloo for CPU ones.
        strategy: `"p2p"`, `"all_gather"`, `"a2a"`, `"a2a+p2p"`, or `"auto"`: for each call, the one that a
            cost model finds fastest. Two groups mean `"a2a+p2p"`.
        a2a_size: For `"a2a+p2p"` on one group, how many consecutive ranks exchange heads.
        timeout: Seconds to wait for a peer: in every transfer on gloo, and in checked calls on NCCL.
            After those, NCCL's watchdog applies, since a timed wait would block the host. `None` leaves it to the
            process group.
        keep_exchanged: Where heads are exchanged, also save `q`, `k`, `v` and `out` in that form for backward.
            That doubles what attention saves, and spares a third of the exchange's bytes.

    Raises:
        ValueError: If the strategy is unknown, `a2a_size` or `keep_exchanged` does not fit it or the group, or this
            rank is not a member.
    """

    # Of each rank, as far as torchrun's variables tell; and of each rank of the last group. Older pickles lack them.
    _nodes: tuple[int, ...] | None = None
    _ring_nodes: tuple[int, ...] = ()

    def __init__(
        self,
        group: Any = None,
        strategy: str = "auto",
        *,
        a2a_size: int | None = None,
        timeout: float | None = None,
        keep_exchanged: bool = False,
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {', '.join(map(repr, STRATEGIES))}, got {strategy!r}")
        if timeout is not None and (not isinstance(timeout, Real) or not 0.001 <= timeout < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds or None, got {timeout!r}")
        if a2a_size is not None:
            a2a_size = checks.integer("a2a_size", a2a_size, least=1)
            if strategy != "a2a+p2p":
                raise ValueError(f"a2a_size applies to strategy='a2a+p2p' only, not {strategy!r}; drop one of them")

        if checks.flag("keep_exchanged", keep_exchanged) and strategy in ("p2p", "all_gather"):
            raise ValueError(f"strategy={strategy!r} exchanges no heads; drop keep_exchanged")

        if isinstance(group, list | tuple):
            groups = _pair(group, strategy, a2a_size)
            strategy, a2a_size = "a2a+p2p", groups[0].size()
        else:
            only = comm.process_group(group)
            groups = [] if only is None else [only]
            if only is None:
                comm.warn_if_launched_with_peers()
        self._size = limits.check("group", math.prod(each.size() for each in groups), "ranks")
        self._rank = groups[-1].rank() if groups else 0
        if len(groups) == 2:
            self._rank = self._rank * groups[0].size() + groups[0].rank()
        if strategy == "a2a+p2p" and a2a_size is None:
            raise ValueError("strategy='a2a+p2p' needs a2a_size=, or group=[a2a_group, p2p_group]")
        if a2a_size is not None and self._size % a2a_size:
            raise ValueError(f"a2a_size={a2a_size} must divide the group's {self._size} ranks")
        self._group_spec = GroupSpec(
            group_names=tuple(each.group_name for each in groups),
            strategy=strategy,
            a2a_size=a2a_size,
            timeout=None if timeout is None else float(timeout),
            first_rank=comm.first_rank(groups),
            place=comm.place_in([comm.Group.named(each.group_name, None) for each in groups]),
            keep_exchanged=keep_exchanged,
        )
        self._ring_nodes = comm.likely_nodes(groups[-1]) if groups else (0,)
        # A rank cannot see the other ranks' two groups, so there the blocks that exchange heads stand for nodes.
        self._nodes = (
            tuple(rank // groups[0].size() for rank in range(self._size)) if len(groups) == 2 else self._ring_nodes
        )
        sizes_made[self._size] += 1
        shutdown.keep_default_group()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_team" in state:  # a pickle of 53f05df or earlier
            state.pop("_encoded_team", None)
            state["_group_spec"] = state.pop("_team")
        vars(self).update(state)

    @property
    def rank(self) -> int:
        """This rank's index in the group; with two groups, `p2p_rank * a2a_size + a2a_rank`."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks that share a sequence."""
        return self._size

    @property
    def strategy(self) -> str:
        """The name of the strategy, which may be `"auto"`."""
        return self._group_spec.strategy

    @untraced
    @counts_refusals
    def sharding(
        self, seq_len: int | Tensor, *, layout: str | Layout = "auto", mask: Mask | None = None, multiple_of: int = 1
    ) -> Sharding:
        """This rank's part of a sequence of `seq_len` tokens. It communicates nothing.

        Args:
            seq_len: The length of the whole sequence; or a jagged batch, whose rows become the mask's documents.
            layout: A `Layout`, `"contiguous"`, `"zigzag"`, `"balanced"`, or `"auto"`: the fastest known for
                `mask`, whose order may change between releases.
            mask: The mask to lay the tokens out for. Its documents also guide `Sharding.shard_batch`.
                Attention is right under any other mask too.
            multiple_of: Each rank gets a multiple of so many tokens, as sequence parallelism and FP8 need.

        Returns:
            A `Sharding`, for `attention` and for cutting tensors.

        Raises:
            ValueError: If the mask or the layout does not fit this length and these ranks, or a limit is exceeded.
                If `multiple_of` does not divide the length, the message says what length to pad to.
        """
        if mask is not None:
            checks.instance("mask", mask, Mask)
        if jagged.is_jagged(seq_len):
            _, ragged = jagged.unwrap("the batch", seq_len)
            seq_len, mask = ragged.tokens, jagged.as_documents(mask, ragged)
        seq_len = checks.integer("seq_len", seq_len, least=0)
        multiple_of = checks.integer("multiple_of", multiple_of, least=1)
        if mask is not None:
            documents(mask, seq_len)  # for its checks
        if not isinstance(layout, Layout):
            layout = by_name(layout, seq_len, self._size, mask, self._nodes, multiple_of)
        if (layout.seq_len, layout.ranks) != (seq_len, self._size):
            raise ValueError(
                f"layout is for {layout.seq_len} tokens on {layout.ranks} ranks, "
                f"but seq_len is {seq_len} and the group has {self._size} ranks"
            )
        if multiple_of > 1 and ((counts := runs_of(layout).counts) % multiple_of).any():
            rank = (counts % multiple_of).argmax()
            raise ValueError(
                f"layout gives rank {rank} {counts[rank]} tokens, against multiple_of={multiple_of}; "
                "change its ranges, or pass a layout's name"
            )
        return Sharding(self._group_spec, self._rank, layout, mask)

    def plan_ahead(
        self,
        sharding: Sharding,
        mask: Mask | None = None,
        *,
        heads: int,
        dim: int,
        kv_heads: int | None = None,
        v_dim: int | None = None,
        latent_dims: tuple[int, int] | None = None,
        batch: int = 1,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
    ) -> None:
        """Plan a later call of `attention` now. It touches no device and communicates nothing.

        Call it in a thread, or in a data loader's worker: the plan lives and is pickled with `sharding`.
        The arguments describe the later call. One that differs just plans anew.

        Args:
            sharding: Its sharding.
            mask: Its mask.
            heads: This rank's query heads.
            dim: The head size of `q` and `k`.
            kv_heads: This rank's key heads; by default `heads`.
            v_dim: The head size of `v`; by default `dim`.
            latent_dims: For a call of `latent_attention`, the widths of `latent` and of `k_rope`.
            batch: The batch size.
            dtype: That of the inputs.
            device: That of the inputs. Only its type counts.

        Raises:
            ValueError: If the sizes or the mask do not fit together.
        """
        checks.instance("sharding", sharding, Sharding)
        mask = Mask() if mask is None else mask
        checks.instance("mask", mask, Mask)
        checks.instance("dtype", dtype, torch.dtype)
        if state_of(sharding).group_spec != self._group_spec:
            raise ValueError("sharding comes from another ContextParallel; call plan_ahead on the one that made it")
        sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads or heads, "qk_dim": dim, "v_dim": v_dim or dim}
        sizes = {name: checks.integer(name.removeprefix("qk_"), size, least=1) for name, size in sizes.items()}
        if heads % sizes["kv_heads"]:
            raise ValueError(f"kv_heads={kv_heads} must divide heads={heads}")
        latent = None if latent_dims is None else _latent(latent_dims, kv_heads)
        if latent is not None:
            sizes["kv_heads"] = 1
        check_batch(mask, batch)
        if self._size == 1:
            return
        group_spec, layout, device_type = self._group_spec, sharding.layout, torch.device(device).type
        others: dict[str, Any] = {"element_size": dtype.itemsize, "keeps_exchanged": group_spec.keep_exchanged, **sizes}
        problem = Problem(mask=mask, layout=layout, kv_layout=layout, device_type=device_type, latent=latent, **others)
        cluster = self._likely_cluster(device_type)
        request = PlanRequest(
            problem, group_spec.strategy, group_spec.a2a_size, self._rank, cluster, len(group_spec.group_names) == 2
        )
        state = state_of(sharding)
        state.planned_ahead = state.planned_ahead or PlannedAhead()
        state.planned_ahead.make(request)

    def _likely_cluster(self, device_type: str) -> Cluster:
        """Before the ranks have met, or in a worker without the group, all nodes are taken to be like this one."""
        with suppress(RuntimeError):
            known = self._group_spec.groups()[-1].known_cluster(device_type)
            if known is not None:
                return known
        return Cluster(self._ring_nodes or (0,) * self._size, of_nodes([this_node(device_type)], device_type))

    def __repr__(self) -> str:
        return f"<ContextParallel {self.strategy!r}, rank {self._rank} of {self._size}>"


def group_spec_of(cp: ContextParallel) -> GroupSpec:
    return cp._group_spec


def _latent(widths: Any, kv_heads: int | None) -> Latent:
    if kv_heads is not None:
        raise ValueError("a latent makes a key head for every query head; drop kv_heads")
    if not isinstance(widths, tuple | list) or len(widths) != 2:
        raise TypeError(f"latent_dims must be the widths of latent and k_rope, such as (512, 64); got {widths!r}")
    return Latent(*(checks.integer("each of latent_dims", width, least=0) for width in widths))


def _pair(group: Sequence[Any], strategy: str, a2a_size: int | None) -> list[ProcessGroup]:
    if len(group) != 2 or any(each is None for each in group):
        raise ValueError("a list as group must be [a2a_group, p2p_group]")
    if strategy not in ("auto", "a2a+p2p"):
        raise ValueError(f"two groups need strategy='a2a+p2p', not {strategy!r}; pass one group for that")
    groups: list[Any] = [comm.process_group(each) for each in group]
    if a2a_size not in (None, groups[0].size()):
        raise ValueError(f"a2a_size={a2a_size} differs from the {groups[0].size()} ranks of the a2a group; drop it")
    shared = comm.shared_ranks(*groups)
    if len(shared) != 1:
        raise ValueError(f"the a2a and p2p groups in group may share only this rank, but they share {shared}")
    return groups
