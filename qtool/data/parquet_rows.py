"""Reading the rows of a Parquet file, a few at a time."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from qtool.data.columns import has_document, is_read, no_document_error
from qtool.errors import InputError, missing_extra
from qtool.hub.datasets import without_nulls

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
# The byte after the magic starts a page's header. It tells a Parquet file from a text that starts with PAR1.
_FILE_START = b"PAR1\x15"


def is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():  # A pipe can be read only once.
            return False
        with path.open("rb") as stream:
            return stream.read(len(_FILE_START)) == _FILE_START
    except OSError:
        return False


def parquet_rows(path: Path, column: str | None) -> Iterator[tuple[object, str]]:
    """Yield each row, with its place in words."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading the Parquet file {path}", "pyarrow", "parquet") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            columns = _columns_to_read(path, file.schema_arrow.names, column)
            numbers = count(1)
            for group in range(file.num_row_groups):  # One reader for all would keep what it has read.
                batches = file.iter_batches(
                    _BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False
                )
                for batch in batches:
                    for row in batch.to_pylist():
                        cells = {name: without_nulls(value) for name, value in row.items()}
                        yield cells, f"Row {next(numbers)} of {path}"
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"{path} is a damaged Parquet file ({cause}). Write or download it again.") from None


def _columns_to_read(path: Path, names: list[str], column: str | None) -> list[str]:
    if not has_document(names, column):
        raise no_document_error(path, names, column)
    wanted = [name for name in names if is_read(name, column)]
    if column is None and [name.lower() for name in wanted] == ["prompt"]:
        return names  # Whether a prompt stands alone depends on the other columns.
    return wanted
