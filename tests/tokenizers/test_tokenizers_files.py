"""Finding a tokenizer's files, telling their format, and refusing bad ones."""

import subprocess
import sys

import pytest

from qtool.errors import InputError
from qtool.tokenizers import load, read_files
from tests.helpers.tiny_tokenizers import LFS, dump, make, write


def test_read_files_copies_only_tokenizer_files(tmp_path):
    assert read_files(tmp_path) == {}
    files = make() | {"config.json": b"{}\r\n", "merges.txt": b"a b"}
    assert read_files(write(tmp_path, files | {"model.safetensors": b"0"})) == files


def test_tokenizer_path_replaces_the_vocabulary(tmp_path, spm):
    files = make() | {"config.json": b"{}", "vocab.json": b"{}"}
    model = write(tmp_path / "model", files)
    kept = {name: files[name] for name in ("config.json", "tokenizer_config.json")}
    loose = write(tmp_path / "loose", {"a.json": spm, "b.model": files["tokenizer.json"], "c": b"{}"})
    assert read_files(model, loose / "a.json") == kept | {"tokenizer.model": spm}
    assert read_files(model, loose / "b.model") == kept | {"tokenizer.json": files["tokenizer.json"]}
    other = {"tokenizer.model": spm, "tokenizer_config.json": b"{ }"}
    folder = write(tmp_path / "other", other | {"config.json": b"[]"})
    assert read_files(model, folder) == other | {"config.json": b"{}"}
    for path, message in (
        (loose, "has no tokenizer"),
        (loose / "c", "not a tok"),
        (loose / "d", "Cannot read"),
    ):
        with pytest.raises(InputError, match=message):
            read_files(model, path)


def test_formats_are_told_by_content(spm):
    data = make()["tokenizer.json"]
    as_json, as_spm = load({"tokenizer.json": data}).fingerprint, load({"tokenizer.model": spm}).fingerprint
    assert load({"tokenizer.model": data}).fingerprint == as_json
    assert load({"tokenizer.json": spm}).fingerprint == as_spm != as_json
    assert load({"tokenizer.json": data, "tokenizer.model": spm}).fingerprint == as_json
    assert load({"tokenizer.json": data, "tokenizer.model": LFS}).fingerprint == as_json
    assert load({"tokenizer.json": data.decode().encode("utf-16")}).fingerprint == as_json


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no tokenizer.json.*`tokenizer_path`"),
        ({"vocab.json": b"{}", "merges.txt": b""}, "how text is split"),
        ({"tokenizer.json": LFS}, "tokenizer.json is a Git LFS pointer"),
        ({"tokenizer.model": LFS}, "tokenizer.model is a Git LFS pointer"),
        ({"tokenizer.model": b""}, "tokenizer.model is empty"),
        ({"tokenizer.model": b"<html>"}, "tokenizer.model is not a"),
        ({"tokenizer.json": b'{"model": {"vo'}, "tokenizer.json is truncated"),
        ({"tokenizer.json": b'{"version": "2.0", "model": {}}'}, "format 2.0, which tokenizers 1.0"),
        ({"tokenizer.model": b"YQ== 0\nYg== 1\n"}, "2 tiktoken ranks.*split pattern is unknown"),
        ({"tokenizer.model": b"YQ== 0\nYg"}, "truncated or damaged tiktoken"),
    ],
)
def test_bad_vocabularies_are_named(files, message):
    with pytest.raises(InputError, match=message):
        load(files)


@pytest.mark.slow
def test_a_sentencepiece_model_cut_anywhere_is_refused(spm, capfd):
    for end in [*range(1, 200), *range(200, len(spm), 41), len(spm) - 1]:
        with pytest.raises(InputError, match=r"tokenizer\.model is"):
            load({"tokenizer.model": spm[:end]})
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", dump({"eos_token": 2})),
        ("tokenizer_config.json", dump({"additional_special_tokens": "<x>"})),
        ("tokenizer_config.json", dump({"added_tokens_decoder": ["<s>"]})),
        ("tokenizer_config.json", dump({"chat_template": [{"name": "default"}]})),
        ("generation_config.json", dump({"eos_token_id": "2"})),
        ("added_tokens.json", dump({"<x>": "y"})),
        ("chat_template.jinja", LFS),
    ],
)
def test_bad_settings_are_named(name, data):
    with pytest.raises(InputError, match=name):
        load(make() | {name: data})


def test_only_the_needed_library_is_imported(tmp_path, spm):
    script = (
        "import pathlib, sys; from qtool.tokenizers import load, read_files\n"
        "heavy = {'torch', 'transformers', 'tokenizers', 'tiktoken', 'sentencepiece', 'jinja2'}\n"
        "print(*heavy & set(sys.modules), end='|')\n"
        "load(read_files(pathlib.Path(sys.argv[1]))).encode('a')\n"
        "print(*heavy & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write(tmp_path, {"tokenizer.model": spm})]
    assert subprocess.check_output(command, text=True) == "|sentencepiece\n"
