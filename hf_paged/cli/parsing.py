"""Finding the subcommands, and how they report errors and warnings."""

import argparse
import sys
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


class UserError(Exception):
    """Printed as one line, with no traceback."""


def warn(*messages: str) -> None:
    for message in messages:
        print(f"hf-paged: warning: {message}", file=sys.stderr)


def add_commands(parser: argparse.ArgumentParser, package: ModuleType) -> None:
    """Each module of `package` is a command: its docstring is the help, and it has `add_arguments(parser)` and
    `run(arguments)`. A subpackage is a group of commands. They import torch only when run, so `--help` is quick."""
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in iter_modules(package.__path__):
        module = import_module(f"{package.__name__}.{found.name}")
        description = module.__doc__ or ""
        # Flags are spelled out in full, so that a new one cannot make an abbreviation ambiguous.
        command = subparsers.add_parser(
            found.name, help=description.partition("\n")[0], description=description, allow_abbrev=False
        )
        if found.ispkg:
            add_commands(command, module)
        else:
            module.add_arguments(command)
            command.set_defaults(run=module.run)
