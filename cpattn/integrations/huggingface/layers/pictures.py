"""How the vision models take their pixels. A *picture* is an image, or a frame of a video.

with a grid     `[patches, width]`, picture after picture, and the frames, height and width of each image or video
stacked         `[pictures, ...]`, maybe with the position of each patch, where -1 marks padding
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools, Ints, offsets
from cpattn_kernels.runtime.uploads import upload

# Nothing in a model tells whether its tower treats each frame alone. These do, as the tests show.
MODEL_TYPES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "gemma4", "paligemma"),
)
_WITH_PREFIX = ("paligemma",)  # their token types may let a prompt see its completion
FEATURES = "mm_encoder_outputs"
EMBEDDED_FIELDS = "pooler_output", "deepstack_features"  # of the tower's results, those that reach the text layers


class Kind(NamedTuple):
    name: str
    pixels: str
    grid: str
    positions: str
    method: str  # of the model, which runs the tower
    placeholder: str  # the config's field for the token that a feature replaces

    @property
    def inputs(self) -> tuple[str, str, str]:
        return self.pixels, self.grid, self.positions


KINDS = (
    Kind("image", "pixel_values", "image_grid_thw", "image_position_ids", "get_image_features", "image_token_id"),
    Kind(
        "video", "pixel_values_videos", "video_grid_thw", "video_position_ids", "get_video_features", "video_token_id"
    ),
)
_FRAME_COUNTS = "num_frames_per_video"
INPUTS = frozenset((*(name for kind in KINDS for name in kind.inputs), _FRAME_COUNTS))


class Pictures(NamedTuple):
    """Those of one kind in one batch. The arrays but `frames` have an entry for each picture."""

    rows: Ints  # in the tensors
    patches: Ints  # or 1 if all are alike. A picture's features are in proportion to them.
    grids: Ints | None
    frames: Ints  # of each image or video
    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]]  # by name: the other axes, and the dtype
    is_needed: Bools


def takes_features(model: Any) -> bool:
    is_known = model.config.model_type in MODEL_TYPES and getattr(model.config, "vision_config", None) is not None
    return is_known and FEATURES in inspect.signature(model.forward).parameters


def _of_kind(kind: Kind, keywords: Mapping[str, Any]) -> Pictures | None:
    pixels, grid, positions = (keywords.get(name) for name in kind.inputs)
    if not isinstance(pixels, Tensor) or pixels.requires_grad or not len(pixels):
        return None
    if grid is not None:
        whole_grids = grid.cpu().numpy().astype(np.int64)
        frames, grids = whole_grids[:, 0], whole_grids.repeat(whole_grids[:, 0], axis=0)
        grids[:, 0] = 1
        rows = patches = grids.prod(axis=1)
    else:
        rows, grids = np.ones(len(pixels), dtype=np.int64), None
        patches = rows if positions is None else (positions != -1).all(-1).sum(-1).cpu().numpy()
        counts = keywords.get(_FRAME_COUNTS)
        frames = rows if kind.name == "image" else np.zeros(0, np.int64) if counts is None else counts.cpu().numpy()
    if rows.sum() != len(pixels) or frames.sum() != len(rows) or not patches.all():
        return None  # the model's own error will tell
    named = {kind.pixels: pixels} | ({} if positions is None else {kind.positions: positions})
    tensors = {name: (tuple(x.shape[1:]), x.dtype) for name, x in named.items()}
    return Pictures(rows, patches, grids, frames, tensors, np.ones(len(rows), dtype=bool))


def of_batch(model: Any, keywords: Mapping[str, Any]) -> dict[Kind, Pictures] | None:
    """`None` if the model must run its tower itself, as for the tower's hidden states, or with tables made for it."""
    given = {name for name, x in keywords.items() if x is not None and x is not False}
    has_tables = any(name.startswith(("image_", "video_")) for name in given - INPUTS)
    returns_states = "output_hidden_states" in given or getattr(
        model.config.vision_config, "output_hidden_states", False
    )
    found = {kind: _of_kind(kind, keywords) for kind in KINDS if kind.pixels in given}
    if FEATURES in given or has_tables or returns_states or any(each is None for each in found.values()):
        return None
    return found  # type: ignore[return-value]


def _token_bounds(own: Pictures, placeholders: int) -> Ints | None:
    """Where each picture's tokens lie among the batch's placeholders, if they can be told apart."""
    bounds, rest = np.divmod(offsets(own.patches) * placeholders, own.patches.sum())
    return None if rest.any() or not placeholders else bounds


def with_needed(own: Pictures, is_placeholder: Bools, is_running: Bools) -> Pictures:
    """A picture is needed if one of its tokens runs. Both arrays have an entry for each token of the batch."""
    running = is_running[is_placeholder].astype(np.int64)
    bounds = _token_bounds(own, len(running))
    return own if bounds is None else own._replace(is_needed=np.diff(offsets(running)[bounds]) > 0)


def can_share_prompts(model: Any) -> bool:
    """Whether equal pictures are known to give equal prompts."""
    return takes_features(model) and model.config.model_type not in _WITH_PREFIX


def digests_by_row(model: Any, keywords: Mapping[str, Any]) -> list[bytes] | None:
    """Of the pictures in each row of the batch. `None` if they cannot be told."""
    found = of_batch(model, keywords) if can_share_prompts(model) else None
    if found is None:
        return None
    tokens = keywords["input_ids"].cpu().numpy()
    digests = [hashlib.blake2b() for _ in tokens]
    for kind, own in found.items():
        placeholders = np.flatnonzero(tokens == getattr(model.config, kind.placeholder))
        bounds = _token_bounds(own, len(placeholders))
        if bounds is None:
            return None
        rows, frames = placeholders[bounds[:-1]] // tokens.shape[1], own.frames.repeat(own.frames)
        parts = [keywords[name].cpu().contiguous().view(torch.uint8).split(own.rows.tolist()) for name in own.tensors]
        for picture, row in enumerate(rows.tolist()):
            grid = None if own.grids is None else own.grids[picture]
            digests[row].update(f"{kind.name} {frames[picture]} {grid} {own.tensors}".encode())
            for each in parts:
                digests[row].update(each[picture].numpy().data)
    return [each.digest() for each in digests]


def run_tower(model: Any, kind: Kind, tensors: Mapping[str, Tensor], grids: Ints | None) -> Any:
    """Each picture counts as an image, or as a video of one frame."""
    pixels = tensors[kind.pixels]
    others = {name: x for name, x in tensors.items() if name != kind.pixels}
    if grids is not None:
        others[kind.grid] = upload(grids, pixels.device)
    elif kind.name == "video":
        others[_FRAME_COUNTS] = torch.ones(len(pixels), dtype=torch.int64, device="cpu")
    return getattr(model, kind.method)(pixels, **others, return_dict=True)
