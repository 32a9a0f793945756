"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`, and a docstring for help."""

from __future__ import annotations

import argparse
import ast
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from deep_gemm._version import __version__
from deep_gemm.errors import InputError, JitError

COMMANDS = ("info", "demo", "bench", "precompile", "cache")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="python -m deep_gemm", description="FP8 GEMMs for NVIDIA Hopper GPUs.")
    parser.add_argument("--version", action="version", version=f"deep_gemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        summary = _summary(name)
        command_parser = commands.add_parser(name, help=summary.replace("%", "%%"), description=summary)
        # Only the chosen command is imported, so none pays for another's imports.
        if name in arguments[:1]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(command_parser)
    args = parser.parse_args(arguments)
    try:
        return int(command.run(args))
    except (InputError, JitError, OSError) as error:
        print(f"{parser.prog} {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _summary(command: str) -> str:
    source = Path(__file__).with_name(f"{command}.py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
