"""The files of a small model on the stand-in Hub, and a download of them that breaks off."""

import random

import pytest

from qtool import hub
from qtool.errors import UnavailableError

REPO = "acme/tiny"
WEIGHTS = random.Random(0).randbytes(300_000)
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": [1, 2]}',
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"{{ messages }}",
    "LICENSE.txt": b"Free to use.",
}
MODEL = SMALL | {"model.safetensors": WEIGHTS}
SIZE = sum(map(len, MODEL.values()))
NEWER = MODEL | {"model.safetensors": WEIGHTS[:200_000]}


def contents(source):
    return {str(p.relative_to(source.path)): p.read_bytes() for p in source.path.rglob("*") if p.is_file()}


NO_MORE = [0] * 20  # Each further attempt is cut off before its first byte.


def break_off(server, after=100_000):
    """A download whose connection drops partway through the weights and does not come back."""
    server.cuts = [after, *NO_MORE]
    with pytest.raises(UnavailableError, match="the same command resumes"):
        hub.download(REPO)
    server.cuts.clear()
