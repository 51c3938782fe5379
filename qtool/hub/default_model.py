"""Choosing the model to use when none is named, and remembering the last download for that purpose."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from qtool.errors import InputError
from qtool.hub.cache import write_if_changed
from qtool.hub.names import Source
from qtool.system.output import cache_dir

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "params.json")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.pth")


@dataclass(frozen=True)
class _LastDownload:
    model: str
    revision: str


def choose() -> tuple[str, str | None]:
    """Return the default model's name, with its commit if it is the last download."""
    model = os.environ.get("QTOOL_MODEL")
    if model:
        log.info("Using %s, from $QTOOL_MODEL.", model)
        return model, None
    if _current_folder_is_checkpoint():
        log.info("Using the checkpoint in the current folder.")
        return ".", None
    last = _last_download()
    if last:
        log.info("Using %s, the last download.", last.model)
        return last.model, last.revision
    raise InputError(
        "No model was named. Give one, set $QTOOL_MODEL, or fetch one first: 'qtool download smollm2-135m'."
    )


def remember(source: Source) -> None:
    assert source.revision is not None
    record = TypeAdapter(_LastDownload).dump_json(_LastDownload(source.name, source.revision))
    try:
        write_if_changed(_record_path(), record)
    except OSError as error:
        log.warning("Cannot record the download (%s), so name the model in later commands.", error)


def forget(model: str, commit: str | None) -> None:
    """Forget the last download if it is this commit of the model, or with None any commit of it."""
    last = _last_download()
    if last and last.model.partition(":")[0] == model and commit in (None, last.revision):
        _record_path().unlink(missing_ok=True)


def _current_folder_is_checkpoint() -> bool:
    has_config = any(Path(name).is_file() for name in _CONFIGS)
    return has_config and any(any(Path().glob(pattern)) for pattern in _WEIGHTS)


def _record_path() -> Path:
    return cache_dir() / "last-download.json"


def _last_download() -> _LastDownload | None:
    try:
        return TypeAdapter(_LastDownload).validate_json(_record_path().read_bytes())
    except (OSError, ValueError):
        return None
