"""The `cpattn` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> None:
    from .. import __version__
    from . import bench, doctor, plan, tune

    parser = argparse.ArgumentParser(prog="cpattn", description="Context-parallel attention for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"bench": bench, "doctor": doctor, "plan": plan, "tune": tune}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    argv = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(argv)
    args.argv = argv
    try:
        modules[args.command].run(args)
    except (ValueError, OSError) as error:
        sys.exit(f"cpattn {args.command}: {error}")
