"""Parquet, a batch of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from hf_paged.rows.row import JobError, Row, as_json

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


class ParquetTable:
    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        with self._opened() as file:
            self.schema = file.schema_arrow
        if repeated := [name for name, times in Counter(self.schema.names).items() if times > 1]:
            raise JobError(f"{self._name}: two columns are named {as_json(repeated[0])}; rename one")

    def rows(self) -> Iterator[Row]:
        with self._opened() as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            for number, fields in enumerate((each for batch in batches for each in batch.to_pylist()), start=1):
                yield Row(f"{self._name}, row {number}", fields, is_from_table=True)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # Without a buffer's size pyarrow reads a whole row group at once, and a file may be a single one.
            with open(self._descriptor, "rb", buffering=0, closefd=False) as file:
                yield parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise JobError(f"cannot read {self._name} as Parquet: {error}") from error
