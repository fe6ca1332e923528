"""Reading bytes as `hf-paged generate` would read a file of them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from hf_paged.rows.planning import plan
from hf_paged.rows.reading.source import open_source
from hf_paged.rows.settings import flag_name
from hf_paged.rows.task import Instructions


def tasks_of(data, name, template=None, **options):
    instructions = Instructions.of({"template": template}, flag_name)
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        with open_source(str(path), template=instructions.template, **options) as source:
            return [plan(row, index, instructions) for index, row in enumerate(source.rows())]


def rows_of(data, name, **options):
    return [task.kept for task in tasks_of(data, name, **options)]


def prompts_of(data, name, **options):
    return [task.prompt for task in tasks_of(data, name, **options)]
