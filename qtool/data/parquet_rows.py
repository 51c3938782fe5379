"""The rows of a Parquet file, a few at a time."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from qtool.data.rows import COLUMNS, has_document, no_document
from qtool.errors import InputError, missing_extra
from qtool.hub.datasets import without_nulls

_BATCH = 64


def is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():  # A pipe can be read only once.
            return False
        with path.open("rb") as stream:
            return stream.read(5) == b"PAR1\x15"  # The mark, and then the first field of a header.
    except OSError:
        return False


def parquet_rows(path: Path, column: str | None) -> Iterator[tuple[object, str]]:
    """Each row, with its place in words."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading the Parquet file {path}", "pyarrow", "parquet") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = _columns_to_read(path, file.schema_arrow.names, column)
            numbers = count(1)
            for group in range(file.num_row_groups):  # One reader for all would keep what it has read.
                for batch in file.iter_batches(_BATCH, [group], columns, use_threads=False):
                    for row in batch.to_pylist():
                        cells = {name: without_nulls(value) for name, value in row.items()}
                        yield cells, f"Row {next(numbers)} of {path}"
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"{path} is a damaged Parquet file ({cause}). Write or download it again.") from None


def _columns_to_read(path: Path, names: list[str], column: str | None) -> list[str]:
    if not has_document(names, column):
        raise no_document(path, names, column)
    wanted = [name for name in names if name.lower() in COLUMNS or name.lower() == (column or "").lower()]
    if column is None and [name.lower() for name in wanted] == ["prompt"]:
        return names  # Whether a prompt stands alone depends on the other columns.
    return wanted
