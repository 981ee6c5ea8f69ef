"""The `warploom` command."""

import argparse
import importlib
from collections.abc import Sequence

import warploom

# Each module has a docstring, `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "info": "warploom._info",
    "bench": "warploom.bench.command",
    "precompile": "warploom._precompile",
    "report": "warploom._report",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warploom", description=warploom.__doc__)
    parser.add_argument("--version", action="version", version=warploom.__version__)
    commands = parser.add_subparsers(metavar="command", required=True)
    for name, path in COMMANDS.items():
        module = importlib.import_module(path)
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    return int(arguments.run(arguments))
