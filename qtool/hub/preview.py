"""A Hub model before its weights are downloaded, so that a refusal or a dry run costs none of them.

A preview is a private temporary folder. It holds the model's small files, and an empty placeholder for each
file of weights, which no program can load. What those files hold is known only to this process.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from qtool.hub.files import is_weights
from qtool.hub.names import Source

RangeReader = Callable[[int, int], bytes]
"""A function that returns a file's bytes from a start up to an end."""


@dataclass(frozen=True)
class RemoteTensor:
    """What a header says of one tensor. The offsets count from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    end: int = 0


@dataclass
class RemoteFile:
    """A file of weights on the Hub. `tensors` is None for a pickle, which has no header."""

    tensors: dict[str, RemoteTensor] | None
    read: RangeReader
    size: int


@dataclass(frozen=True)
class Preview(Source):
    """A source without its weights. `hub.complete` gives the same commit with them."""

    ref: str = "main"
    """The branch, tag or commit that was asked for."""
    files: dict[str, RemoteFile] = field(default_factory=dict, repr=False, compare=False)
    """The files of weights, by the names of their placeholders."""

    def small_file(self, name: str) -> Path | None:
        """Return the path of a file that the preview holds whole, if it has one of this name."""
        path = self.path / name
        return path if path.is_file() and not is_weights(name) else None


_previews: "weakref.WeakValueDictionary[Path, Preview]" = weakref.WeakValueDictionary()


def new_preview(name: str, commit: str, ref: str) -> Preview:
    """Return an empty preview, whose folder lasts as long as the object does."""
    scratch = Path(tempfile.mkdtemp(prefix="qtool-preview-")).resolve()
    # The folder has the model's name, so that an error that names one of its files names the model too.
    preview = Preview(path=scratch / name, name=name, revision=commit, ref=ref)
    weakref.finalize(preview, shutil.rmtree, scratch, ignore_errors=True)
    preview.path.mkdir(parents=True)
    _previews[preview.path] = preview
    return preview


def remote_file(path: Path) -> RemoteFile | None:
    """Return what a placeholder stands for, or None if the path is an ordinary file."""
    for folder in path.parents:
        if preview := _previews.get(folder):
            return preview.files.get(path.relative_to(folder).as_posix())
    return None
