import codecs
import gzip
import json
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from qtool import data as documents
from qtool.errors import InputError, UnavailableError
from qtool.models.native import NativeModel
from qtool.quantize.calibration import input_statistics, selection
from qtool.quantize.calibration.input_statistics import sink_importance
from qtool.system import input_limits
from tests.helpers import tiny
from tests.helpers.calibration_data import parquet


@pytest.fixture
def tokenizer(model):
    return NativeModel(model).tokenizer


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def choose(tokenizer, *files, limit=128, length=64):
    return selection.choose(files, tokenizer, limit, length, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
def test_rows_of_every_length_are_used_and_padding_is_never_counted(
    qtool, model, tokenizer, monkeypatch, batch_size
):
    rows = jsonl(Path("rows.jsonl"), [{"text": " the" * count} for count in (0, 3, 40, 5000)])
    assert sorted(map(len, choose(tokenizer, rows, length=256).sequences))[:2] == [3, 40]
    seen, add = [], input_statistics.InputStatistics.add
    monkeypatch.setattr(
        input_statistics.InputStatistics,
        "add",
        lambda self, x, *rest, **options: (seen.append(len(x)), add(self, x, *rest, **options)),
    )
    options = ["--calibration", rows, "--batch-size", batch_size, "--json"]
    result = qtool("quantize", model, "--quant", {"linear:gptq": {}}, *options)
    assert result.json["manifest"]["calibration"]["tokens"] == 5043 and "5043 tokens" in result.err
    assert sum(seen) == 5043 * 8  # four input groups in each of two blocks


@pytest.mark.slow
def test_the_batch_size_does_not_change_the_model(qtool, model):
    spec = {"linear:gptq": {"calibration_limit": 12, "calibration_seq_length": 50}}
    for size in (1, 4):
        assert qtool("quantize", model, "--quant", spec, "--batch-size", size, "-o", size).code == 0
    one, four = (NativeModel(Path(size)).matrix("model.layers.0.self_attn.o_proj") for size in "14")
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
    rows = jsonl(
        tmp_path / "a.jsonl",
        [{"messages": [{"role": "user", "content": c}]} for c in ("the", [{"type": "text", "text": "the"}])],
    )
    assert choose(tokenizer, rows).sequences == [tokenizer.encode("<|start|>user\nthe<|end|>")] * 2


def test_a_small_file_gets_its_share_beside_a_large_one(tokenizer, tmp_path):
    (tmp_path / "large").write_text(" the" * 50000)
    (tmp_path / "small").write_text(" and" * 640)
    chosen = choose(tokenizer, tmp_path / "large", tmp_path / "small", limit=16)
    tokens = [token for sequence in chosen.sequences for token in sequence]
    assert len(tokens) == 16 * 64 and abs(tokens.count(*tokenizer.encode(" and")) - 512) <= 64


@pytest.mark.slow
@pytest.mark.parametrize("end", ["\n", ""], ids=["lines", "one line"])
def test_a_large_file_is_sampled_throughout_in_little_memory(tokenizer, tmp_path, end):
    (tmp_path / "large").write_text((" the" * 20 + end) * 30000 + (" and" * 20 + end) * 30000)
    tracemalloc.start()
    chosen = choose(tokenizer, tmp_path / "large", limit=32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 6 < sum(tokenizer.encode(" and")[0] in sequence for sequence in chosen.sequences) < 28
    assert peak < (tmp_path / "large").stat().st_size / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "holds no text"),
        (b'{"text": " "}\n', "holds no text"),
        (b'{"text": "a"}\n\n{"text": \n', "Line 3 of .* is not valid JSON"),
        (b'{"body": "a"}\n', r"Line 1 .*\['body'\]"),
        (b'{"messages": ["a"]}\n', "without a role"),
        (b'{"messages": [{"role": "user", "text": "a"}]}', "Line 1 .* content is missing"),
        (b'{"text": "\\ud83d"}', "Line 1 .* half of a character"),
        (b'[\n  {"text": "a"},\n', "cut short"),
        (b'[\n{"text": "a"},\n{"text": a}]', r"Row 2 \(line 3\) of .* not valid JSON"),
        (b"[1]\n", "not a JSON object"),
        (b'{"text": "caf\xe9"}\n', "not UTF-8"),
        (b"PAR1 and a long header\0", "binary"),
        (b"PAR1\x15\0 and then cut short", "damaged Parquet"),
        (gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "damaged gzip"),
        (b'{"text": 7}', "text of the wrong type"),
        (b'{"input_ids": []}', "holds no text"),
        (b'{"input_ids": [1]}\n{"input_ids": [500]}', "Line 2 .* id 500"),
        (b'{"input_ids": [1, -100]}', "-100 in input_ids"),
        (b'{"input_ids": [true]}', "True in input_ids"),
        (b'{"input_ids": [[1, 2]]}', "one list of integers"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "attention_mask"),
    ],
)
def test_bad_files_are_named(tokenizer, tmp_path, data, words):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=words):
        choose(tokenizer, tmp_path / "a.jsonl")


@pytest.mark.slow
def test_too_few_tokens_are_warned_of(qtool, model):
    Path("short.txt").write_text(" the" * 10)
    result = qtool("quantize", model, "--quant", {"linear:gptq": {}}, "--calibration", "short.txt", "--json")
    assert "10 calibration tokens are too few" in result.json["warnings"][0]


def test_given_ids_that_fit_are_used_exactly_and_in_order(tokenizer, tmp_path):
    tokenizer.prefix = [tiny.START]
    rows = [tiny.IDS[at:] + tiny.IDS[:at] for at in range(8)]
    path = jsonl(tmp_path / "ids", [{"input_ids": row} for row in rows])
    assert choose(tokenizer, path, limit=8).sequences == choose(tokenizer, path, limit=99).sequences == rows
    fewer = choose(tokenizer, path, limit=3).sequences
    assert len(fewer) == 3 and all(row in rows for row in fewer)
    assert choose(tokenizer, path, length=40).sequences[:2] == [tiny.IDS[:40], tiny.IDS[40:]]
    padded = jsonl(path, [{"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1]}])
    assert choose(tokenizer, padded).sequences == [[7, 8]]


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text or None, "id": 7},
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda text: {"input_ids": list(text.encode())},
    ],
)
def test_parquet_and_gzip_are_told_by_content_and_give_the_same_tokens(tokenizer, tmp_path, row):
    rows = [row(line[:40]) for line in tiny.prose().splitlines()[:100]]
    plain = jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "b").write_bytes(gzip.compress(plain.read_bytes()))
    for path in (tmp_path / "b", parquet(tmp_path / "c.txt", rows, row_group_size=70)):
        assert choose(tokenizer, path, limit=8).sequences == choose(tokenizer, plain, limit=8).sequences


def test_a_parquet_file_is_streamed_even_within_a_row_group(tmp_path):
    import pyarrow

    rng = random.Random(0)
    rows = [{"text": rng.randbytes(4000).hex()} for _ in range(4000)]
    path = parquet(tmp_path / "a", rows, compression="none", use_dictionary=False, write_batch_size=64)
    peak = max(pyarrow.total_allocated_bytes() for _ in documents.read_documents(path, 8192))
    assert peak < path.stat().st_size / 4


def test_parquet_needs_a_known_column_and_pyarrow(tokenizer, tmp_path, monkeypatch):
    path = parquet(tmp_path / "a", [{"body": "a"}])
    with pytest.raises(InputError, match=r"columns \['body'\]"):
        choose(tokenizer, path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UnavailableError, match=r"pip install 'qtool\[parquet\]'"):
        choose(tokenizer, path)


def test_sharegpt_turns_are_messages(tokenizer, tmp_path):
    turns = [{"from": "human", "value": "the"}, {"from": "gpt", "value": "and"}]
    assert choose(tokenizer, jsonl(tmp_path / "a", [{"conversations": turns}])).sequences == [
        tokenizer.encode("<|start|>user\nthe<|end|><|start|>assistant\nand<|end|>")
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a"])
def test_a_row_too_long_to_hold_is_refused(tokenizer, tmp_path, monkeypatch, name):
    monkeypatch.setattr(input_limits, "ROW_CHARACTERS", 5000)
    assert choose(tokenizer, jsonl(tmp_path / name, [{"text": " the" * 1000}])).tokens == 1000
    with pytest.raises(InputError, match=r"Line 1 .* longer than 5,000"):
        choose(tokenizer, jsonl(tmp_path / name, [{"text": " the" * 9000}]))


def test_the_first_token_of_each_sequence_gains_a_tenth_of_its_squared_input():
    x = torch.tensor([[1.0, 0], [3, 0], [0, 0], [5, 5], [0, 2]])
    weights = sink_importance(x, [2, 2, 1]).square().flatten()
    assert weights.tolist() == pytest.approx([2, 1, 10001, 1, 1.1])
