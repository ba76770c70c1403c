"""`./dev`, with stand-ins for Python and for `nvidia-smi`."""

import shutil

import pytest

from conftest import ROOT
from support.commands import run

# It makes a `.venv` that holds a copy of itself, and prints what pip is asked for.
PYTHON = """#!/bin/sh
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; else echo "$@" > "$HOME/pip"; fi
"""


@pytest.mark.parametrize("listing, extras", [("GPU 0: NVIDIA H100", "[dev,gpu]"), ("No devices were found", "[dev]")])
def test_it_adds_the_gpu_extra_where_it_sees_a_gpu(tmp_path, listing, extras):
    for name in ("dev", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name, text in {"python3": PYTHON, "nvidia-smi": f"#!/bin/sh\necho {listing}"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    run(tmp_path / "dev", "true", python=False, env={"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert (tmp_path / "pip").read_text().strip().endswith(extras)
