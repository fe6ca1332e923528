"""Run a Python program with hf_paged.enable(), so that the models it loads are patched.

It takes the place of `python` in a command: `hf-paged run train.py --epochs 3`, or `hf-paged run -m lm_eval ...`. The
program gets all that follows its name, and its exit status is the command's.
"""

import argparse
import os
import runpy
import sys
from importlib.util import find_spec

from hf_paged.cli.parsing import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, and its arguments")


def run(arguments: argparse.Namespace) -> int:
    from hf_paged.patching.enabling import enable

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UserError("name the program: hf-paged run SCRIPT ..., or hf-paged run -m MODULE ...")
    program, sys.argv = command[0], command
    enable()
    try:
        _run_program(program, arguments.is_module)
    except BrokenPipeError:  # Our own commands end quietly on this one, but here any pipe or socket may be the cause.
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _run_program(program: str, is_module: bool) -> None:
    if is_module:
        _search_first(os.getcwd())
        if not program.partition(".")[0] or find_spec(program.partition(".")[0]) is None:
            raise UserError(f"no module is named {program!r}; for a file, leave out -m")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(program):
            raise UserError(f"there is no file {program!r}; for a module, put -m before its name")
        _search_first(os.path.dirname(os.path.realpath(program)))
        runpy.run_path(os.path.abspath(program), run_name="__main__")


def _search_first(folder: str) -> None:
    """Python puts the program's folder where ours is now, unless it was told to put none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
