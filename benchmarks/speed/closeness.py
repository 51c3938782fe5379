"""KL divergence from the float model as llama-perplexity defines it, for GGUF files and for qtool's files.

llama-perplexity saves the float model's predictions for the second half of each chunk of text. Both sides are
scored against that one file, so they have the same tokens and the same reference.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from commands import output

from qtool import api

CHUNK = 512
_FIRST_SCORED = CHUNK // 2
_MAGIC = b"_logits_"
_LEAST_LOG_PROBABILITY = -16  # llama-perplexity leaves less likely tokens out of its sum.


@dataclass(frozen=True)
class Reference:
    """The float model's predictions on the first `chunks` chunks of a text, which are kept in `file`."""

    file: Path
    programs: Path
    chunks: int
    threads: int

    def record(self, floats: Path, text: Path) -> None:
        if not self.file.exists():
            draft = self.file.with_suffix(".draft")
            self._perplexity(floats, "-f", text, "--kl-divergence-base", draft)
            draft.rename(self.file)

    def kl_of_gguf(self, gguf: Path) -> float:
        printed = self._perplexity(gguf, "--kl-divergence-base", self.file, "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", printed)[1])

    def kl_of_qtool_file(self, path: Path) -> float:
        model = api.load(path, device="cpu", threads=self.threads, max_seq_length=CHUNK)
        prefix = model.tokenizer.prefix
        per_token = []
        for tokens, expected in self._read():
            ids = [*prefix, *tokens[len(prefix) : -1]]  # llama-perplexity puts any BOS over the first token.
            model.runner.advance_to_cpu(ids[:_FIRST_SCORED], 0)
            for position, log_p in enumerate(expected, _FIRST_SCORED):
                log_q = model.runner.advance_to_cpu([ids[position]], position).flatten().log_softmax(-1)
                terms = log_p.exp() * (log_p - log_q)
                per_token.append(float(terms[log_p > _LEAST_LOG_PROBABILITY].sum()))
        return sum(per_token) / len(per_token)

    def _perplexity(self, gguf: Path, *arguments: object) -> str:
        sizes = ["-c", CHUNK, "-b", CHUNK, "--chunks", self.chunks, "-t", self.threads]
        return output(self.programs / "llama-perplexity", "-m", gguf, *sizes, *arguments)

    def _read(self):
        """Yield each chunk's tokens, and the log-probabilities at its scored positions."""
        with self.file.open("rb") as stream:
            assert stream.read(len(_MAGIC)) == _MAGIC
            length, vocabulary, chunks = np.fromfile(stream, np.int32, 3).tolist()
            tokens = np.fromfile(stream, np.int32, chunks * length).reshape(chunks, length)
            padded = vocabulary + vocabulary % 2
            row = np.dtype([("scale", np.float32), ("least", np.float32), ("codes", np.uint16, padded)])
            for chunk in tokens:
                rows = np.fromfile(stream, row, length - 1 - _FIRST_SCORED)
                log_p = rows["scale"][:, None] * rows["codes"][:, :vocabulary] + rows["least"][:, None]
                yield chunk.tolist(), torch.from_numpy(log_p)
