"""The one place where errors become messages and exit codes."""

import errno

import typer

from qtool.cli.process import INTERRUPTED
from qtool.errors import InputError, QtoolError, UnavailableError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LACKING = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ESTALE)
_NO_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")


def explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return INTERRUPTED, "Interrupted. No output is half written; run the same command to go on."
    if isinstance(error, QtoolError):
        return error.exit_code, str(error)
    if isinstance(error, typer.TyperException):
        command = context.command_path if (context := getattr(error, "ctx", None)) else "qtool"
        return InputError.exit_code, f"{error.format_message()} See '{command} --help'."
    if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
        remedy = "Close other programs, lower --batch-size or --max-seq-length, or pass --max-memory."
        return UnavailableError.exit_code, f"There is not enough memory. {remedy}"
    if isinstance(error, OSError):
        place = f" for {error.filename}" if error.filename else ""
        if error.errno in _FULL:
            return (
                UnavailableError.exit_code,
                f"There is no room on the disk{place}. Free some, or use another disk.",
            )
        if error.errno in _LACKING:
            return UnavailableError.exit_code, f"{error.strerror}{place}. Check the disk and 'ulimit -a'."
        if error.filename and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG):
            return InputError.exit_code, f"Cannot use {error.filename}: {error.strerror}. Check the path."
    line = next(iter(str(error).splitlines()), "")
    return 1, f"This is a bug in qtool ({type(error).__name__}: {line}). Pass --debug for the traceback."
