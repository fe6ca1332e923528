"""`--lora-adapters`, in TGI's syntax."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from hf_paged.cli.parsing import UserError
from hf_paged.rows.adapter import attach_adapter
from hf_paged.rows.row import JobError


class Adapter(NamedTuple):
    name: str
    source: str  # A name on the Hub, or a folder.
    revision: str | None
    peft_name: str  # PEFT makes it a module's name, which cannot have the dots of a name on the Hub.


def read_adapters(text: str) -> list[Adapter]:
    adapters: list[Adapter] = []
    for entry in filter(None, map(str.strip, text.split(","))):
        name, has_source, source = entry.partition("=")
        source, revision = source if has_source else name, None
        if "@" in source and not Path(source).exists():
            source, _, revision = source.rpartition("@")
        name = name if has_source else source
        if not (name and source) or revision == "":
            raise ValueError("each adapter must be ID or NAME=PATH, with an optional @REVISION")
        if any(name == other.name for other in adapters):
            raise ValueError(f"two adapters are named {name!r}")
        adapters.append(Adapter(name, source, revision, f"served_{len(adapters):04}"))
    return adapters


def load_adapters(model: Any, adapters: list[Adapter], cache_dir: str | None) -> None:
    for adapter in adapters:
        where = {key: value for key, value in (("revision", adapter.revision), ("cache_dir", cache_dir)) if value}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Several adapters are the point.
                attach_adapter(model, adapter.source, adapter_name=adapter.peft_name, adapter_kwargs=where)
        except JobError as error:
            raise UserError(str(error)) from error
