"""The one place where errors become messages and exit codes."""

import errno
import os
import re

import typer

from qtool.cli.process import INTERRUPTED
from qtool.errors import InputError, QtoolError, UnavailableError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LACKING = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ESTALE)
_NO_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")
# numpy's and torch's writers lose the error number, and say only that they could not write everything.
_SHORT_WRITE = re.compile(
    r"\d+ requested and \d+ written|unexpected pos \d+ vs \d+|PytorchStreamWriter failed"
)


def explain(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message, which ends with the error's notes on where work was kept."""
    code, message = _classify(error)
    return code, " ".join([message, *getattr(error, "__notes__", ())])


def _full_disk(error: BaseException) -> str | None:
    """Return a sentence that gives the cause, if a full disk led to this error.

    safetensors and the compilers quote the system's words in errors of their own.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    files = [each.filename for each in chain if isinstance(each, OSError) and each.filename]
    place = f" for {files[0]}" if files else ""
    text = "\n".join(map(str, chain))
    numbers = [each.errno for each in chain if isinstance(each, OSError)]
    for number in _FULL:
        if number in numbers or os.strerror(number) in text:
            return f"There is no room on the disk{place} ({os.strerror(number)})."
    if short_write := _SHORT_WRITE.search(text):
        return f"There is no room on the disk{place}, to judge by a write that failed ({short_write[0]})."
    return None


def _classify(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return INTERRUPTED, "Interrupted. No output is half written; run the same command to go on."
    if isinstance(error, QtoolError):
        return error.exit_code, str(error)
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "qtool"
        return InputError.exit_code, f"{error.format_message()} See '{command} --help'."
    if cause := _full_disk(error):
        remedy = "Free some space, or use another disk (-o for outputs, TMPDIR for temporary files)."
        return UnavailableError.exit_code, f"{cause} {remedy}"
    if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
        remedy = "Close other programs, lower --batch-size or --max-seq-length, or pass --max-memory."
        return UnavailableError.exit_code, f"There is not enough memory. {remedy}"
    if isinstance(error, OSError):
        place = f" for {error.filename}" if error.filename else ""
        if error.errno in _LACKING:
            return UnavailableError.exit_code, f"{error.strerror}{place}. Check the disk and 'ulimit -a'."
        if error.filename and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG):
            return InputError.exit_code, f"Cannot use {error.filename}: {error.strerror}. Check the path."
    line = next(iter(str(error).splitlines()), "")
    return 1, f"This is a bug in qtool ({type(error).__name__}: {line}). Pass --debug for the traceback."
