"""Runs a script on the pretend GPU, and prints what each step of its optimizer has launched and compiled.

export TRITON_INTERPRET=1 PYTHONPATH=tests
torchrun --nproc-per-node 2 -m support.pretend_gpu H100 examples/train.py --model small --steps 2

Every call of flash-attn 4 and cudnn.flex_attention also goes through the installed package, without its compiler.
"""

import argparse
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import interpreter, vendors
from . import MODELS, pretend_gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--without-extra", action="store_true", help="as if the gpu extra were not installed")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("set TRITON_INTERPRET=1, which Triton reads when it is imported")
    has_extra = args.model in ("H100", "B200") and not args.without_extra
    if has_extra and not vendors.are_installed():
        parser.error('run `pip install ".[gpu]"` first, or pass --without-extra')
    real = vendors.Vendors(10 * MODELS[args.model].capability[0], compiles=False) if has_extra else None
    interpreter.start()

    def report(*_):
        record = {"rank": dist.get_rank(), "launches": gpu.launches, "compiled": real.compiled if real else []}
        sys.stdout.write(f"pretend {args.model}: {json.dumps(record)}\n")
        gpu.forget()
        record["compiled"].clear()

    init_process_group, init_device_mesh = dist.init_process_group, device_mesh.init_device_mesh
    sys.argv, sys.path[0] = [str(args.script), *args.arguments], str(args.script.parent)
    with (
        mock.patch.object(
            dist, "init_process_group", lambda _, *rest, **more: init_process_group("gloo", *rest, **more)
        ),
        mock.patch.object(
            device_mesh, "init_device_mesh", lambda _, *rest, **more: init_device_mesh("cpu", *rest, **more)
        ),
        register_optimizer_step_post_hook(report),
        pretend_gpu(args.model, has_extra, real) as gpu,
    ):
        runpy.run_path(str(args.script), run_name="__main__")


if __name__ == "__main__":
    main()
