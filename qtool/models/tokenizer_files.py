"""The tokenizer files that go with a checkpoint and its adapter."""

import logging
from pathlib import Path

from qtool import tokenizers
from qtool.checkpoint.reader import Checkpoint
from qtool.tokenizers.files import is_tokenizer_file
from qtool.tokenizers.overlay import with_adapter_files

log = logging.getLogger(__name__)


def read_tokenizer_files(checkpoint: Checkpoint, replacement: Path | None) -> dict[str, bytes]:
    """`replacement` is a tokenizer that the user named in the place of the model's own."""
    if checkpoint.carried:
        original = {name: data for name, data in checkpoint.carried.items() if is_tokenizer_file(name)}
        if not replacement:
            original |= checkpoint.read_vocabulary()
    else:
        original = tokenizers.read_files(checkpoint.folder)
    files = original
    if checkpoint.adapter:
        saved = tokenizers.read_files(checkpoint.adapter.folder)
        newer = [name for name, data in saved.items() if name != "config.json" and original.get(name) != data]
        if newer and not replacement:
            log.info("The adapter's own %s is used.", ", ".join(newer))
        files = with_adapter_files(files, saved)
    return tokenizers.replace_files(files, replacement)
