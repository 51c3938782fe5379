"""The tokenizer.json that a .pte gives to apps, in the library that they read it with."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from qtool import tokenizers
from qtool.errors import InputError
from qtool.export.executorch import app_tokenizer
from qtool.models.native import NativeModel
from tests.helpers import tiny
from tests.helpers.tiny_tokenizers import CHATML, SPECIAL, dump, make, user, vocabulary, write

TEXT = "the naïve café, hello 世界"
APP = """
import json, sys
from pytorch_tokenizers import CppHFTokenizer
tokenizer = CppHFTokenizer()
tokenizer.load("tokenizer.json")
prompt, answer = json.load(sys.stdin)
print(json.dumps([tokenizer.encode(prompt, 0, 0), "".join(map(tokenizer.decode, answer))]))
"""


def model_with(folder, files, rows=512):
    tiny.write(folder, vocab_size=rows, hidden_size=32, num_hidden_layers=1, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    return NativeModel(write(folder, files))


def with_fields(**fields):
    return make() | {"tokenizer.json": dump(vocabulary() | fields)}


def assert_the_app_agrees(model, folder, text=TEXT):
    ours = model.tokenizer
    carried = model.tokenizer_files | app_tokenizer.files_for_apps(model)
    write(folder, {"tokenizer.json": carried["tokenizer.json"]})
    prompt = ours.render_chat(user(text))
    answer = ours.encode("hello world the fox", special_tokens=False)
    done = subprocess.run(
        [sys.executable, "-c", APP],
        input=json.dumps([prompt, answer]),
        cwd=folder,
        capture_output=True,
        text=True,
        check=True,
    )
    ids, shown = json.loads(done.stdout)
    assert ids == ours.encode(prompt, special_tokens=False)
    assert shown.strip() == "hello world the fox"
    # qtool itself goes on reading the model's own file, which composes accents.
    decomposed = "cafe\u0301 fox"
    assert tokenizers.load(tokenizers.replace_files(carried, None)).encode(decomposed) == ours.encode(
        decomposed
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NFC", "metaspace", "prepend", "sentencepiece", "added in the config"])
def test_an_app_gets_our_ids_and_shows_spaces(tmp_path, spm, caplog, kind):
    config = {"chat_template": CHATML, "additional_special_tokens": SPECIAL[3:]}
    files = {
        "NFC": with_fields(normalizer={"type": "NFC"}),
        "metaspace": make("metaspace"),
        "prepend": make("prepend"),
        "sentencepiece": {"tokenizer.model": spm, "tokenizer_config.json": dump(config)},
        "added in the config": make(chat_template="<tool>" + CHATML, additional_special_tokens=["<tool>"]),
    }[kind]
    assert_the_app_agrees(model_with(tmp_path / "model", files), tmp_path / "app")
    assert "other ids" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "release, rows", [("llama2", 32000), pytest.param("llama3", 128256, marks=pytest.mark.thorough)]
)
def test_metas_tokenizers_in_an_app(tmp_path, caplog, release, rows):
    if not (data := os.environ.get("QTOOL_TEST_DATA")):
        pytest.skip("QTOOL_TEST_DATA is not set")
    files = {"tokenizer.model": Path(data, "tokenizers", release, "tokenizer.model").read_bytes()}
    assert_the_app_agrees(model_with(tmp_path / "model", files, rows), tmp_path / "app", tiny.prose()[:3000])
    assert "other ids" not in caplog.text


def test_a_file_that_apps_read_rightly_is_left_alone(model):
    assert app_tokenizer.files_for_apps(NativeModel(model)) == {}


def test_other_ids_for_the_same_words_are_reported(tmp_path, caplog):
    stripping = [token | {"rstrip": True} for token in vocabulary()["added_tokens"]]
    app_tokenizer.files_for_apps(model_with(tmp_path / "model", with_fields(added_tokens=stripping)))
    assert "other ids" in caplog.text


def test_a_tokenizer_that_apps_cannot_load_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"apps cannot use this tokenizer.*NFKC"):
        app_tokenizer.check(model_with(tmp_path / "model", with_fields(normalizer={"type": "NFKC"})))


def test_changed_words_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(app_tokenizer, "_rewrite", lambda whole, tokenizer: whole)
    with pytest.raises(InputError, match=r"would read .*café.* as .*cafe"):
        app_tokenizer.check(model_with(tmp_path / "model", with_fields(normalizer={"type": "NFC"})))
