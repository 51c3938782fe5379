import codecs
import json
import tracemalloc
from pathlib import Path

import pytest
import tiny
import torch

from qtool.errors import InputError
from qtool.models.pretrained import Pretrained
from qtool.quantize import calibration, moments


@pytest.fixture
def tokenizer(model):
    return Pretrained(model).tokenizer


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def choose(tokenizer, *files, limit=128, length=64):
    return calibration.choose(files, tokenizer, limit, length, seed=0)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_rows_of_every_length_are_used_and_padding_is_never_counted(
    qtool, model, tokenizer, monkeypatch, batch_size
):
    rows = jsonl(Path("rows.jsonl"), [{"text": " the" * count} for count in (0, 3, 40, 5000)])
    assert sorted(map(len, choose(tokenizer, rows, length=256).sequences))[:2] == [3, 40]
    seen, add = [], moments.Moments.add
    monkeypatch.setattr(
        moments.Moments, "add", lambda self, x, *rest: (seen.append(len(x)), add(self, x, *rest))
    )
    options = ["--calibration", rows, "--batch-size", batch_size, "--json"]
    result = qtool("quantize", model, "--quant", {"linear:gptq": {}}, *options)
    assert result.json["manifest"]["calibration"]["tokens"] == 5043 and "5043 tokens" in result.err
    assert sum(seen) == 5043 * 8  # four input groups in each of two blocks


def test_the_batch_size_does_not_change_the_model(qtool, model):
    spec = {"linear:gptq": {"calibration_limit": 12, "calibration_seq_length": 50}}
    for size in (1, 4):
        assert qtool("quantize", model, "--quant", spec, "--batch-size", size, "-o", size).code == 0
    one, four = (Pretrained(Path(size)).matrix("model.layers.0.self_attn.o_proj") for size in "14")
    assert torch.eq(one.codes, four.codes).float().mean() > 0.97


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_from_windows_gives_the_same_tokens(tokenizer, tmp_path, name, encoding):
    lines = [line + " é 日本" for line in tiny.prose()[:4000].splitlines()]
    lines = [json.dumps({"text": line}, ensure_ascii=False) for line in lines] if "jsonl" in name else lines
    (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    (tmp_path / "saved").write_bytes(codecs.encode("\r\n".join(lines), encoding))
    assert choose(tokenizer, tmp_path / "saved").sequences == choose(tokenizer, tmp_path / name).sequences


def test_messages_go_through_the_chat_template(tokenizer, tmp_path):
    rows = jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "the"}]}])
    assert choose(tokenizer, rows).sequences == [tokenizer.encode("<|start|>user\nthe<|end|>")]


def test_a_small_file_gets_its_share_beside_a_large_one(tokenizer, tmp_path):
    (tmp_path / "large").write_text(" the" * 50000)
    (tmp_path / "small").write_text(" and" * 640)
    chosen = choose(tokenizer, tmp_path / "large", tmp_path / "small", limit=16)
    tokens = [token for sequence in chosen.sequences for token in sequence]
    assert len(tokens) == 16 * 64 and abs(tokens.count(*tokenizer.encode(" and")) - 512) <= 64


def test_a_large_file_is_sampled_throughout_in_little_memory(tokenizer, tmp_path):
    (tmp_path / "large").write_text((" the" * 20 + "\n") * 30000 + (" and" * 20 + "\n") * 30000)
    tracemalloc.start()
    chosen = choose(tokenizer, tmp_path / "large", limit=32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 6 < sum(tokenizer.encode(" and")[0] in sequence for sequence in chosen.sequences) < 28
    assert peak < (tmp_path / "large").stat().st_size / 4


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "holds no text"),
        (b'{"text": " "}\n', "holds no text"),
        (b'{"text": "a"}\n\n{"text": \n', "Line 3 of .* is not valid JSON"),
        (b'{"prompt": "a"}\n', r"Line 1 .*\['prompt'\]"),
        (b'{"messages": ["a"]}\n', "without a role"),
        (b"[1]\n", "not a JSON object"),
        (b'{"text": "caf\xe9"}\n', "not UTF-8"),
        (b"PAR1 and a long header\0", "binary"),
    ],
)
def test_bad_files_are_named(tokenizer, tmp_path, data, words):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=words):
        choose(tokenizer, tmp_path / "a.jsonl")


def test_too_few_tokens_are_warned_of(qtool, model):
    Path("short.txt").write_text(" the" * 10)
    result = qtool("quantize", model, "--quant", {"linear:gptq": {}}, "--calibration", "short.txt", "--json")
    assert "10 calibration tokens are too few" in result.json["warnings"][0]
