"""The C header that `export` writes beside a `.so`, if it is asked to."""

from collections.abc import Iterable
from pathlib import Path

from qtool.errors import InputError, option
from qtool.export.aoti.c_interface import HEADER
from qtool.system.output import check_output, staged


def _is_up_to_date(path: Path) -> bool:
    """Every model has the same header, so one that an earlier export wrote is in nobody's way."""
    try:
        is_same_size = path.is_file() and path.stat().st_size == HEADER.stat().st_size
        return is_same_size and path.read_bytes() == HEADER.read_bytes()
    except OSError:
        return False


def check_header(path: Path, *, output: Path, force: bool, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a header that cannot be written beside this output."""
    if path.resolve().is_relative_to(output.resolve()) or output.resolve().is_relative_to(path.resolve()):
        raise InputError(
            f"The header {path} and the output {output} are in each other's way. "
            f"Give {option('header')} a name of its own, such as qtool.h."
        )
    if not _is_up_to_date(path):
        check_output(path, folder=False, force=force, inputs=inputs, size=HEADER.stat().st_size)


def write_header(path: Path, *, force: bool) -> None:
    if not _is_up_to_date(path):
        with staged(path, folder=False, force=force) as draft:
            draft.write_bytes(HEADER.read_bytes())
