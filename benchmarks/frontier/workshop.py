"""What all the entrants on one model share: its folder, its texts, and llama.cpp's float file and logits."""

import json
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import llama
import texts
from commands import note, output, remembered
from processes import apart

_DOMAINS = {"Code": texts.CODE, "Legal": texts.LEGAL}


def default_calibration(model: str) -> dict:
    """Return the model's folder, and the tokens that qtool calibrates on by default, in whole windows."""
    from transformers import AutoTokenizer

    from qtool import hub
    from qtool.models.opening import open_pretrained
    from qtool.quantize.calibration import selection

    folder = hub.resolve(model).path.absolute()
    pretrained = open_pretrained(folder)
    widest = max(width for _, width in pretrained.outline.matrix_shapes.values())
    count = selection.default_limit(widest, texts.LENGTH)
    chosen = selection.choose([], pretrained.tokenizer, count, texts.LENGTH, seed=0)
    ids = [token for sequence in chosen.sequences for token in sequence]
    return {
        "folder": str(folder),
        "windows": [ids[start : start + texts.LENGTH] for start in range(0, len(ids), texts.LENGTH)],
        "text": AutoTokenizer.from_pretrained(folder).decode(ids),  # This keeps the control tokens.
    }


@dataclass
class Workshop:
    """Each thing is made on first use, and kept under `work`."""

    model: str
    work: Path
    wikitext: Path
    windows: int
    threads: int

    @cached_property
    def folder(self) -> Path:
        folder = self.work / self.model.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def domains(self) -> dict[str, list[Path]]:
        return {"WikiText": [self.wikitext], **_DOMAINS}

    @cached_property
    def _calibration(self) -> dict:
        return remembered(
            self.folder / "calibration.json", lambda: apart("workshop", "default_calibration", self.model)
        )

    @property
    def checkpoint(self) -> Path:
        return Path(self._calibration["folder"])

    @cached_property
    def calibration_tokens(self) -> Path:
        file = self.folder / "calibration.jsonl"
        file.write_text(
            "".join(json.dumps({"input_ids": ids}) + "\n" for ids in self._calibration["windows"])
        )
        return file

    @cached_property
    def programs(self) -> Path:
        return llama.programs(self.work, avx2=False)

    @cached_property
    def float_gguf(self) -> Path:
        converter = llama.source(self.work) / "convert_hf_to_gguf.py"
        return self._made(
            "float.gguf", sys.executable, converter, self.checkpoint, "--outtype", "f16", "--outfile"
        )

    @cached_property
    def importance_matrix(self) -> Path:
        text = self.folder / "calibration.txt"
        text.write_text(self._calibration["text"])
        options = ["-m", self.float_gguf, "-f", text, "--parse-special", "--no-ppl", *self._window_options]
        return self._made("imatrix.gguf", self.programs / "llama-imatrix", *options, "-o")

    def kl_by_llama_cpp(self, file: Path) -> dict[str, float]:
        """llama-perplexity scores the second half of each of a text's first windows."""
        perplexity = [self.programs / "llama-perplexity", *self._window_options, "--chunks", self.windows]
        found = {}
        for domain, sources in self.domains.items():
            text = self.folder / f"{domain}.txt"
            text.write_text("\n".join(source.read_text() for source in sources))
            record = [*perplexity, "-m", self.float_gguf, "-f", text, "--kl-divergence-base"]
            logits = self._made(f"{domain}-{self.windows}.logits", *record)
            printed = output(*perplexity, "-m", file, "--kl-divergence-base", logits, "--kl-divergence")
            found[domain] = float(re.search(r"Mean +KLD: +(\S+)", printed)[1])
        return found

    def kl_by_transformers(self, folder: Path) -> dict[str, float]:
        """transformers scores every token of windows that are spread over a text."""
        _, _, windows = apart(
            "texts", "prepare", self.model, self.calibration_tokens, 0, self.domains, self.windows
        )
        result = apart("evaluator", "score", str(folder), str(self.checkpoint), windows, self.folder)
        return {domain: scores["kl"] for domain, scores in result["scores"].items()}

    @property
    def _window_options(self) -> list:
        return ["-c", texts.LENGTH, "-b", texts.LENGTH, "-t", self.threads]

    def _made(self, name: str, *command: object) -> Path:
        """Return a kept file. The command makes it, at the path that is given as its last word."""
        file = self.folder / name
        if not file.exists():
            note(f"Making {file}")
            draft = file.with_stem(f"{file.stem}-draft")
            output(*command, draft)
            draft.rename(file)
        return file
