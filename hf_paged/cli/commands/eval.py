"""Evaluate a model with lm-evaluation-harness.

The arguments are those of `lm-eval`, whose --model is the backend `hf-paged`. For example:
hf-paged eval --model_args pretrained=gpt2 --tasks hellaswag
"""

import argparse
import sys
from importlib import import_module
from importlib.util import find_spec

from hf_paged.cli.parsing import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # No argument begins with this, so all of them are lm-eval's, and --help too.
    parser.add_argument("harness_arguments", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("lm_eval"):
        raise UserError("lm-eval is not installed; in a clone of hf_paged, run: pip install '.[eval]'")
    from lm_eval.__main__ import cli_evaluate

    given = arguments.harness_arguments or ["--help"]
    if given[0] not in ("ls", "validate"):
        flags = given[1:] if given[0] == "run" else given
        if not {"-h", "--help"} & set(flags):
            import_module("hf_paged.integrations.lm_eval")
            _check_backend(flags)
        given = ["run", "--model", "hf-paged", *flags]  # A later --model wins.
    own, sys.argv = sys.argv, ["lm-eval", *given]
    try:
        cli_evaluate()
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(error) from error
    finally:
        sys.argv = own
    return 0


def _check_backend(flags: list[str]) -> None:
    """Our other commands take the model's name as --model."""
    from lm_eval.api.registry import model_registry

    parser = argparse.ArgumentParser(prog="hf-paged eval", add_help=False, allow_abbrev=False)
    parser.add_argument("--model", "-M")
    if (name := parser.parse_known_args(flags)[0].model) and name not in model_registry:
        raise UserError(f"--model names a backend of lm-eval; to evaluate {name}, pass --model_args pretrained={name}")
