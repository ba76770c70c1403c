"""The picture of a plan: the mask coloured by rank, and each strategy's timeline."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..planning.cost.model import Estimate, best
from ..planning.problem import Problem
from ..sequence.geometry import bands
from ..sequence.layout import runs_of

_PIXELS = 800
_COLOURS = {"forward": "#7fb2e5", "backward": "#2b6cb0", "transfer": "#e8923a"}


def _draw_mask(figure: Figure, axes: Axes, problem: Problem) -> None:
    layout, length = problem.layout, problem.layout.seq_len
    samples = np.unique(np.linspace(0, length - 1, _PIXELS).astype(np.int64))
    owners = runs_of(layout).owner_of(samples)
    image = np.full((len(samples), len(samples)), np.nan)
    for q0, q1, k0, k1, lo, hi, _, _ in bands(problem.mask, length, length):
        rows, columns = slice(*samples.searchsorted([q0, q1])), slice(*samples.searchsorted([k0, k1]))
        ahead = samples[columns] - samples[rows, None]
        image[rows, columns] = np.where((lo <= ahead) & (ahead <= hi), owners[rows, None], image[rows, columns])
    colours = colormaps["turbo"].resampled(layout.ranks + 2)
    norm = BoundaryNorm(np.arange(layout.ranks + 1) - 0.5, colours.N)
    shown = axes.imshow(image, cmap=colours, norm=norm, extent=(0, length, length, 0), interpolation="nearest")
    figure.colorbar(shown, label="rank", ticks=range(0, layout.ranks, max(layout.ranks // 8, 1)), shrink=0.8)
    axes.set(xlabel="key", ylabel="query", title="Visible pairs, by the rank that holds the query")
    axes.locator_params(nbins=4)


def _draw_timelines(axes: Axes, estimates: list[Estimate]) -> None:
    for row, estimate in enumerate(estimates):
        now = 0.0
        for direction, compute, transfer, seconds_taken in estimate.phases:
            for seconds, top, colour in ((compute, row - 0.35, direction), (transfer, row, "transfer")):
                width = 0.6 if len(estimate.phases) < 60 else 0
                axes.broken_barh([(now, seconds * 1e3)], (top, 0.33), fc=_COLOURS[colour], ec="white", lw=width)
            now += seconds_taken * 1e3
    chosen = best(estimates)
    names = [f"{each.name}\n(auto)" if each is chosen else each.name for each in estimates]
    axes.set_yticks(range(len(estimates)), names)
    axes.set(xlabel="modelled milliseconds", title="Compute and transfers of the slowest rank", xlim=0)
    axes.invert_yaxis()
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    axes.legend(handles=handles, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.13), frameon=False)


def draw(problem: Problem, estimates: list[Estimate], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.3))
    _draw_mask(figure, left, problem)
    _draw_timelines(right, estimates)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=100)
