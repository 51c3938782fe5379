"""A long text is encoded a chunk at a time, and must still get the ids of the whole."""

import json
import os
import random
import tracemalloc
from pathlib import Path

import pytest

from qtool import api, tokenizers
from qtool.data import encoding, read_documents, sequences
from qtool.evaluate import scores
from qtool.models.native import NativeModel
from qtool.quantize.calibration.selection import CORPUS
from tests.helpers import tiny

REAL = sorted(Path(os.environ.get("QTOOL_TEST_DATA", "absent"), "tokenizers").glob("*/"))


def mixed_text():
    """Prose, code and other scripts, and then stretches without spaces, of digits, and of blanks."""
    rng = random.Random(0)
    files = [CORPUS / f"{name}.jsonl" for name in ("prose", "code", "languages")]
    rows = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()[:6]]
    odd = ["".join(rng.choices("日本語の文章、です。", k=3000)), " 1234567" * 400, "a \n\n  " * 500]
    return "\n".join([*(row.get("text", "") for row in rows), *odd])


def check_same_windows(tokenizer, path, monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK", 1024)
    path.write_text(mixed_text(), encoding="utf-8")
    whole = scores.windows(tokenizer.encode(mixed_text(), special_tokens=False), tokenizer.prefix, 100)
    [document] = read_documents(path)
    assert [ids for ids in sequences(document, tokenizer, 100) if len(ids) > 1] == whole


def test_chunks_give_the_ids_of_the_whole_text(model, tmp_path, monkeypatch):
    check_same_windows(NativeModel(model).tokenizer, tmp_path / "a.txt", monkeypatch)


@pytest.mark.thorough
@pytest.mark.parametrize("folder", REAL, ids=lambda folder: folder.name)
def test_the_same_with_real_tokenizers(folder, tmp_path, monkeypatch):
    check_same_windows(tokenizers.load(tokenizers.read_files(folder)), tmp_path / "a.txt", monkeypatch)


@pytest.mark.slow
def test_eval_spreads_its_limit_over_the_text_and_never_holds_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK", 2048)
    text = tiny.prose()[:30000].replace("\n", " ") * 20
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    loaded = api.load(model)
    windows = scores.spread(scores.windows(loaded.tokenizer.encode(text), [], 128), 3)
    (tmp_path / "ids.jsonl").write_text("\n".join(json.dumps({"input_ids": ids}) for ids in windows))
    wanted = api.evaluate(loaded, tmp_path / "ids.jsonl", seq_length=128).scores
    tracemalloc.start()
    found = api.evaluate(loaded, tmp_path / "long.txt", seq_length=128, limit=3).scores
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == wanted
    assert peak < len(text) / 2
