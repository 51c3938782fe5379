"""Run llama.cpp's convert_hf_to_gguf.py once for each JSON list of arguments, in one process.

The converter knows a tokenizer by a hash, and wants SentencePiece of some families. So a tiny model's
tokenizer is taken for GPT-2's, which is how it splits text.
"""

import json
import sys
from pathlib import Path

source, *jobs = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

import convert_hf_to_gguf  # noqa: E402
from conversion.base import ModelBase, TextModel  # noqa: E402

TINY_TOKENIZER_BYTES = 100_000
write = ModelBase.write


def write_tiny(model):
    tokenizer = Path(model.dir_model, "tokenizer.json")
    if tokenizer.is_file() and tokenizer.stat().st_size < TINY_TOKENIZER_BYTES:
        model.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        model.set_vocab = lambda: TextModel._set_vocab_gpt2(model)
    write(model)


ModelBase.write = write_tiny
for job in jobs:
    sys.argv[1:] = json.loads(job)
    convert_hf_to_gguf.main()
