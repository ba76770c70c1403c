"""The relative error of causal attention in bf16 and in FP8, in the 2-norm, against the reference in fp64."""

from __future__ import annotations

from functools import partial

import torch

import cpattn
from cpattn.cli import report
from cpattn.cli.bench.baselines import differentiate

NAMES = ("out", "dq", "dk", "dv")


def main() -> None:
    torch.manual_seed(0)
    device, mask = "cuda" if torch.cuda.is_available() else "cpu", cpattn.Mask(causal=True)
    inputs = [torch.randn(1, 2048, heads, 128).to(device, torch.bfloat16) for heads in (4, 1, 1, 4)]
    exact = differentiate(partial(cpattn.reference_attention, mask=mask), *(x.double() for x in inputs))
    rows = []
    for name in ("bf16", "HYBRID", "E4M3"):
        recipe = None if name == "bf16" else cpattn.Float8CurrentScaling(fp8_dpa=True, fp8_format=name)
        with cpattn.fp8_autocast(recipe is not None, recipe):
            results = differentiate(partial(cpattn.attention, mask=mask), *inputs)
        errors = (float((got - want).norm() / want.norm()) for got, want in zip(results, exact, strict=True))
        rows.append({"name": name, **dict(zip(NAMES, errors, strict=True))})
    print(report.table({"name": ("", str), **{name: (name, "{:.1%}".format) for name in NAMES}}, rows))


if __name__ == "__main__":
    main()
