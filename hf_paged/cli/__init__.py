"""The `hf-paged` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from hf_paged.cli import commands
from hf_paged.cli.parsing import UserError, add_commands


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hf-paged", description="PagedAttention for Hugging Face transformers.")
    parser.add_argument("--version", action="version", version=version("hf-paged"))
    add_commands(parser, commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UserError as error:
        print(f"hf-paged: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("hf-paged: interrupted", file=sys.stderr)
        return 130
    # The reader has closed the pipe, as `head` does. Redirecting keeps Python from reporting it again at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
