"""Dealing a step's documents to the data-parallel replicas, as the rows that each of them runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import cpattn
from parallel import Meshes


class Row(NamedTuple):
    tokens: Tensor  # `[1, tokens]`
    mask: cpattn.Mask
    layout: str | cpattn.Layout
    loss_weight: float  # on a rank's summed loss


def of_this_replica(args: argparse.Namespace, meshes: Meshes, tokens: Tensor, cu_seqlens: list[int]) -> Iterator[Row]:
    """`tokens` are those of the whole step, and `cu_seqlens` the boundaries of its documents."""
    window = None if args.window is None else (args.window, 0)
    lengths = np.diff(cu_seqlens).tolist()
    replica, replicas = meshes.dp.get_local_rank(), meshes.dp.size()
    if not args.pack_step:
        size = tokens.shape[1] // replicas
        first = replica * size
        boundaries = [each - first for each in cu_seqlens if first <= each <= first + size]
        labels = max(sum(lengths) - len(lengths), 1)
        mask = cpattn.Mask(causal=True, window=window, cu_seqlens=boundaries)
        yield Row(tokens[:, first : first + size], mask, args.layout, meshes.fsdp.size() / labels)  # FSDP divides
        return

    try:
        passes = cpattn.pack_step(
            lengths,
            meshes.cp.size(),
            max_tokens_per_rank=args.max_tokens_per_rank,
            mask=cpattn.Mask(causal=True, window=window),
            groups=replicas,
            group=replica,
        )
    except ValueError as error:
        sys.exit(f"--max-tokens-per-rank: {error}. --seq-len cuts the documents.")
    documents = tokens.split(lengths, dim=1)
    for each in passes:
        row = torch.cat([tokens[:, :0], *(documents[sample] for sample in each.samples)], dim=1)
        yield Row(row, each.mask, each.layout, each.loss_weight)
