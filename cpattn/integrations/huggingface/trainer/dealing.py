"""Dealing the samples. Every rank runs the loader of one process whose batch is that of all groups together.

So the order, the last batch, a stream's shards and resuming are as in that process. A group collates only its part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .. import internals
from ..checks.keywords import SHARES

_KEPT_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


@dataclass(frozen=True)
class Shares:
    """How many samples each group has of a short batch. A group without any repeats one, which must not count."""

    counts: tuple[int, ...]
    group: int
    is_cut: bool  # whether this group has fewer than usual

    def as_tensor(self) -> Tensor:
        """A user's code may take every entry of a batch for one."""
        return torch.tensor([*self.counts, self.group, self.is_cut])

    @classmethod
    def of(cls, x: Tensor | None) -> Shares | None:
        if x is None:
            return None
        *counts, group, is_cut = x.tolist()
        return cls(tuple(counts), group, bool(is_cut))

    @property
    def own(self) -> int:
        return self.counts[self.group]

    @property
    def weight(self) -> float:
        """With this factor, the mean over the groups is that over the samples."""
        return self.own * len(self.counts) / sum(self.counts)


@dataclass(frozen=True)
class _Deal:
    groups: int
    group: int
    per_group: int

    def own(self, samples: int) -> slice:
        first = self.group * self.per_group
        return slice(first, first + self.per_group) if first < samples else slice(0, 1)

    def collate(self, function: Callable[..., Any], samples: Sequence[Any]) -> Any:
        batch = function(samples[self.own(len(samples))])
        if len(samples) < self.groups * self.per_group:
            counts = [min(max(len(samples) - each * self.per_group, 0), self.per_group) for each in range(self.groups)]
            batch[SHARES] = Shares(tuple(counts), self.group, counts[self.group] < self.per_group).as_tensor()
        return batch


class _OwnSamples(Dataset[Any]):
    """Reads only this group's samples of each batch."""

    def __init__(self, dataset: Any, deal: _Deal) -> None:
        self.dataset = dataset
        self._deal = deal

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle must not find the data set's own methods
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        own, samples = self._deal.own(len(indices)), [None] * len(indices)
        read = getattr(self.dataset, "__getitems__", None)
        samples[own] = read(indices[own]) if read else [self.dataset[index] for index in indices[own]]
        return samples


def _of_only_sample(function: Callable[..., Any], samples: Sequence[Any]) -> Any:
    return function(samples[0])


def _seeding_by_group(worker_init_fn: Any, group: int) -> Any:
    """A group's workers get the same seeds, so that a random collator gives its ranks the same batch."""
    is_by_rank = isinstance(worker_init_fn, partial) and "rank" in worker_init_fn.keywords
    return partial(worker_init_fn, rank=group) if is_by_rank else worker_init_fn


def _for_all_groups(loader: Any, deal: _Deal, is_split: bool) -> DataLoader[Any]:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    dataset, sampler = loader.dataset, None
    if not isinstance(dataset, IterableDataset):
        dataset, sampler = _OwnSamples(dataset, deal), loader.sampler
    if isinstance(sampler, LengthGroupedSampler) and not is_split:
        sampler = copy(sampler)
        sampler.batch_size *= deal.groups
    collate = loader.collate_fn if loader.batch_size else partial(_of_only_sample, loader.collate_fn)
    return DataLoader(
        dataset,
        batch_size=deal.groups * deal.per_group,
        sampler=sampler,
        drop_last=loader.drop_last,
        collate_fn=partial(deal.collate, collate),
        worker_init_fn=_seeding_by_group(loader.worker_init_fn, deal.group),
        **{name: getattr(loader, name) for name in _KEPT_OPTIONS},
    )


class Dealer:
    """Takes over an accelerator's `prepare_data_loader`.

    Attributes:
        marks_short_batches: Whether the trainer's own loop will read the loader. Others would not know `SHARES`,
            so their batches are dealt, and filled up, as accelerate deals them to replicas.
        keeps_generators: Whether each group must keep its own random state, as it does for sampling.
    """

    marks_short_batches = False
    keeps_generators = False

    def __init__(self, accelerator: Any, group_size: int) -> None:
        self._accelerator = accelerator
        self._groups, self._group = accelerator.num_processes // group_size, accelerator.process_index // group_size
        accelerator.prepare_data_loader = self.prepare

    def prepare(self, loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None) -> Any:
        from accelerate.data_loader import prepare_data_loader

        if internals.is_prepared(loader):
            return loader
        accelerator = self._accelerator
        has_own_batches = loader.batch_size is None and not isinstance(loader.dataset, IterableDataset)
        if self.marks_short_batches and not has_own_batches and type(loader) is DataLoader:
            deal = _Deal(self._groups, self._group, self.per_group(loader.batch_size or 1))
            loader = _for_all_groups(loader, deal, accelerator.split_batches)
            # A sampler may draw from the global generator, which the groups' collators have moved apart.
            dealing = {"num_processes": 1, "process_index": 0, "rng_types": [] if self.keeps_generators else ["torch"]}
        else:
            loader.worker_init_fn = _seeding_by_group(loader.worker_init_fn, self._group)
            dealing = {"num_processes": self._groups, "process_index": self._group}
            dealing |= {"rng_types": list(accelerator.rng_types), "split_batches": accelerator.split_batches}
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            put_on_device=accelerator.device_placement if device_placement is None else device_placement,
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            non_blocking=accelerator.non_blocking,
            use_stateful_dataloader=accelerator.use_stateful_dataloader,
            **dealing,
        )
        internals.register_loader(accelerator, prepared)
        return prepared

    def per_group(self, batch_size: int) -> int:
        if not self._accelerator.split_batches:
            return batch_size
        if batch_size % self._groups:
            raise ValueError(f"with split_batches, the batch size must be a multiple of the {self._groups} groups")
        return batch_size // self._groups
