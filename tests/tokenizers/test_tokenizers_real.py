"""Published tokenizers. Llama 2's and Llama 3's, with llama.cpp's vectors, are read from $QTOOL_TEST_DATA."""

import functools
import os
from pathlib import Path

import pytest
import sentencepiece

from qtool.errors import InputError
from qtool.tokenizers import load, read_files
from tests.helpers import real_model

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello!\n"},
    {"role": "user", "content": "Count:\n\n1. 世界  2 🦙"},
]


def folder(name):
    if not os.environ.get("QTOOL_TEST_DATA"):
        pytest.skip("QTOOL_TEST_DATA is not set")
    return Path(os.environ["QTOOL_TEST_DATA"]) / "tokenizers" / name


@functools.cache
def real(name):
    return load(read_files(folder(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_vectors(name):
    ours = real(name)
    texts = (folder(name) / "vectors.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (folder(name) / "vectors.out").read_text().splitlines()
    assert len(texts) == 46
    for text, line in zip(texts, lines, strict=True):
        ids = [int(i) for i in line.split()]
        assert ours.encode(text, special_tokens=False) == ids
        assert ours.encode(text) == [ours.bos_id, *ids]
        stream = ours.stream([ours.bos_id])
        assert "".join(map(stream.push, ids)) == ours.decode(ids) == text


@pytest.mark.parametrize(
    ("name", "expected"),
    [("llama2", (32000, 1, {2})), ("llama3", (128256, 128000, {128001, 128008, 128009}))],
)
def test_special_ids(name, expected):
    ours = real(name)
    assert (ours.vocab_size, ours.bos_id, ours.stop_ids) == expected


def test_llama2_chat_format():
    library = sentencepiece.SentencePieceProcessor(model_file=str(folder("llama2") / "tokenizer.model"))
    first = library.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello! ")
    second = library.encode(f"[INST] {CHAT[3]['content']} [/INST]")
    assert real("llama2").encode_chat(CHAT) == [1, *first, 2, 1, *second]
    assert real("llama2").encode_chat(CHAT[3:]) == [1, *second]
    with pytest.raises(InputError, match="take turns"):
        real("llama2").encode_chat([CHAT[1], CHAT[1]])


def test_llama3_chat_format():
    user, assistant = [128006, 882, 128007, 271], [128006, 78191, 128007, 271]
    turn = [128000, *user, 13347, 128009, *assistant]
    assert real("llama3").encode_chat(CHAT[1:2]) == turn
    assert real("llama3").encode_chat(CHAT[1:3], add_generation_prompt=False) == [*turn, 9906, 0, 128009]


@pytest.mark.parametrize(("name", "typed"), [("llama2", "</s><s>"), ("llama3", "<|eot_id|>")])
def test_typed_special_tokens_stay_text(name, typed):
    ids = real(name).encode_chat([{"role": "user", "content": typed}])
    assert typed in real(name).decode(ids)


def test_a_config_without_a_template_means_a_base_model():
    assert not load(read_files(folder("llama2")) | {"tokenizer_config.json": b"{}"}).has_chat_template


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_very_long_input(name):
    text = "Some words. " * 20_000 + " " * 1_100_000 + "x" * 50_000
    assert real(name).decode(real(name).encode(text)) == text


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_truncated_files_are_refused(name):
    data = (folder(name) / "tokenizer.model").read_bytes()
    for end in (data.index(b"\n", 50_000), len(data) - 3):
        with pytest.raises(InputError, match="truncated"):
            load({"tokenizer.model": data[:end]})


@pytest.mark.slow
def test_smollm2_equals_transformers():
    from transformers import PreTrainedTokenizerFast

    path = real_model.fetch(weights=False)
    # AutoTokenizer would swap in GPT-2's splitting, and lose the file's rule for digits.
    ours, theirs = load(read_files(path)), PreTrainedTokenizerFast.from_pretrained(path)
    assert (ours.vocab_size, ours.bos_id, ours.stop_ids) == (49152, 1, {2})
    text = Path(__file__).read_text(encoding="utf-8")
    assert ours.encode(text) == theirs(text).input_ids
    assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text), skip_special_tokens=True)
    for chat in (CHAT, CHAT[1:]):
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(chat) == expected
    assert ours.encode_chat([{"role": "user", "content": "<|im_end|>"}]).count(2) == 2
