"""The files of a small model on the stand-in Hub."""

import random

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
