"""Where the prompts come from: the command line, a file or standard input."""

import os
import stat
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.prompt_file import Row, rows_of_arguments, rows_of_file


def read_rows(prompts: list[str], file_name: str | None, output: Path | None, is_plain_text: bool = False) -> list[Row]:
    """Refuses a file that is also the output, under whatever name or redirection."""
    if prompts:
        if file_name is not None:
            raise UserError("give prompts as arguments or with --prompts, not both")
        if len(prompts) == 1 and os.path.splitext(prompts[0])[1] in (".jsonl", ".txt") and os.path.isfile(prompts[0]):
            raise UserError(f"{prompts[0]} is a file; to read prompts from it, write --prompts {prompts[0]}")
        return rows_of_arguments(prompts)
    if file_name is None and sys.stdin.isatty():
        raise UserError("no prompts; give them as arguments, with --prompts FILE or on standard input")
    path = None if file_name == "-" else file_name
    name = "standard input" if path is None else path
    try:
        with nullcontext(sys.stdin.buffer) if path is None else open(path, "rb") as file:
            if _is_output(file, output):
                raise UserError(f"the output is the same file as the prompts ({name}); choose another --output")
            data = file.read()
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from error
    return rows_of_file(data, name, is_plain_text)


def _is_output(file: IO[bytes], output: Path | None) -> bool:
    try:
        source, target = os.fstat(file.fileno()), os.stat(output or sys.stdout.fileno())
    except OSError:  # The output is not there yet, or a stream has no file behind it.
        return False
    return stat.S_ISREG(source.st_mode) and os.path.samestat(source, target)
