"""The tokenizer files that go with a checkpoint and its adapter."""

import logging
from pathlib import Path

from qtool import tokenizers
from qtool.formats.checkpoint import Checkpoint
from qtool.output import MANIFEST

log = logging.getLogger(__name__)


def read_tokenizer_files(checkpoint: Checkpoint, replacement: Path | None) -> dict[str, bytes]:
    """`replacement` is a tokenizer that the user named in the place of the model's own."""
    if carried := checkpoint.carried:
        return tokenizers.replace_files({k: v for k, v in carried.items() if k != MANIFEST}, replacement)
    folder, adapter = checkpoint.folder, checkpoint.adapter
    files = tokenizers.read_files(folder, replacement)
    if adapter and not replacement:  # training may have changed the template or the stop token
        saved = tokenizers.read_files(adapter.folder)
        if "chat_template" in str(saved.get("tokenizer_config.json")):
            files.pop("chat_template.jinja", None)
        if newer := {n: data for n, data in saved.items() if n != "config.json" and files.get(n) != data}:
            log.info("The adapter's own %s is used.", ", ".join(newer))
            files |= newer
    return files
