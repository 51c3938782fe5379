"""A GGUF's tokenizer and header, in llama.cpp and the other programs that read them."""

import json
import random
import resource
import shutil
import subprocess
from base64 import b64encode
from pathlib import Path

import gguf
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from qtool import api
from qtool.formats.artifact import bundle
from qtool.models.native import NativeModel
from qtool.tokenizers.tiktoken_ranks import PATTERN
from tests.helpers import families, tiny
from tests.helpers.tiny_tokenizers import BOS, CHATML, END, EOS, SPECIAL, START, dump, make, vocabulary, write

llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not installed")


def model_with(folder, files, family="llama"):
    tiny.write(folder, family, head_dim=24, num_hidden_layers=1, eos_token_id=EOS)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    return write(folder, files)


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def llama_cpp_ids(path, text):
    command = ["llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.check_output(command, text=True))


def with_added(style, contents, **flags):
    """Return tokenizer files with these tokens added after the vocabulary."""
    data = vocabulary(style)
    for i, content in enumerate(contents, len(data["model"]["vocab"])):
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        data["added_tokens"].append({"id": i, "content": content, **plain, **flags})
    return make() | {"tokenizer.json": dump(data)}


@pytest.mark.slow
@llama_cpp
@pytest.mark.parametrize("style", ["bytes", "prepend"])
def test_markers_with_low_bars_are_one_token_each(qtool, tmp_path, oracle, style):
    markers = ["<\uff5ctool▁calls▁begin\uff5c>", "<tool▁sep>", "<think>"]
    files = with_added(style, markers)
    assert qtool("export", model_with(tmp_path / "m", files), "-o", "m.gguf").code == 0
    expected = oracle(files)("".join(markers)).input_ids
    assert llama_cpp_ids("m.gguf", "".join(markers)) == expected and len(expected) == 4
    kinds = [fields("m.gguf")["tokenizer.ggml.token_type"][i] for i in expected[1:]]
    assert kinds == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED, gguf.TokenType.USER_DEFINED]


def split_by(pattern, corpus, **model_changes):
    """Return the files of a byte-level BPE that splits text by a pattern, and was trained on this corpus."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    data = json.loads(tokenizer.to_str())
    data["model"] |= model_changes
    return make() | {"tokenizer.json": dump(data)}


@pytest.mark.slow
@llama_cpp
def test_qwen3_5_keeps_combining_marks_in_their_words(qtool, tmp_path):
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    text = "नमस्ते दुनिया 12"
    model = model_with(tmp_path / "m", split_by(PRETOKENIZE_REGEX, [text]))
    assert qtool("export", model, "-o", "m.gguf").code == 0
    expected = NativeModel(model).tokenizer.encode(text)
    assert llama_cpp_ids("m.gguf", text) == expected and len(expected) == 5


def test_ignore_merges_is_let_through_only_where_it_changes_no_token(qtool, tmp_path):
    pattern = PATTERN.replace("{1,3}", "")  # llama.cpp's name for this one always merges.
    files = split_by(pattern, ["hello"], ignore_merges=True)
    assert qtool("export", model_with(tmp_path / "reached", files), "-o", "m.gguf").code == 0
    assert fields("m.gguf")["tokenizer.ggml.pre"] == "qwen2"

    merges = json.loads(files["tokenizer.json"])["model"]["merges"]
    files = split_by(pattern, ["hello"], ignore_merges=True, merges=merges[:-1])
    qtool("export", model_with(tmp_path / "unreached", files), "-o", "n.gguf").refused(2, "splits text")


@pytest.mark.slow
@llama_cpp
def test_gemma_4_has_its_merges_and_prints_its_markers(qtool, tmp_path):
    files = with_added("prepend", ["<|channel>", "<|turn>"], special=True)
    data = json.loads(files["tokenizer.json"])
    data["normalizer"] = data["normalizer"]["normalizers"][1]  # It marks spaces, and prepends none.
    model = families.write(tmp_path / "m", "gemma4_text_k_eq_v", eos_token_id=EOS)
    (model / "generation_config.json").unlink()
    write(model, files | {"tokenizer.json": dump(data)})
    assert qtool("export", model, "-o", "m.gguf").code == 0
    text = "<|channel><|turn>the quick  fox\n\nhello 東京"
    expected = NativeModel(model).tokenizer.encode(text)
    assert llama_cpp_ids("m.gguf", text) == expected
    found = fields("m.gguf")
    assert found["tokenizer.ggml.model"] == "gemma4"
    kinds = [found["tokenizer.ggml.token_type"][i] for i in expected[1:3]]
    assert kinds == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]


@pytest.mark.slow
@llama_cpp
@pytest.mark.parametrize(
    "post, flags",
    [
        (None, {"add_bos_token": True}),
        ("<s> $A", {"add_bos_token": False}),
        ("<s> $A </s>", {}),
        ("<s> $A", {"add_eos_token": True}),
        ("<s> $A", {"bos_token": "<|im_start|>"}),
    ],
)
def test_bos_and_eos_are_added_as_after_llama_cpps_conversion(qtool, tmp_path, post, flags):
    model = model_with(tmp_path / "m", make(post=post, **flags))
    assert qtool("export", model, "-o", "m.gguf").code == 0
    adds = gguf.SpecialVocab(model).add_special_token
    expected = NativeModel(model).tokenizer.encode("fox", special_tokens=False)
    if adds.get("bos"):
        expected = [BOS, *expected]
    if adds.get("eos"):
        expected = [*expected, EOS]
    assert llama_cpp_ids("m.gguf", "fox") == expected


@pytest.mark.parametrize(("post", "warns"), [("<s> </s> $A", True), ("<s> $A </s>", False)])
def test_a_second_token_before_a_text_is_warned_of(tmp_path, caplog, post, warns):
    api.export(model_with(tmp_path / "m", make(post=post)), output=tmp_path / "m.gguf", verify=False)
    assert ("puts <s></s> before a text" in caplog.text) == warns


@pytest.mark.slow
@llama_cpp
@pytest.mark.parametrize("name", ["epoch_0", "Phi-3-distilled", "phi3"])
@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_the_folders_name_changes_no_token(qtool, tmp_path, oracle, family, name):
    if family == "phi3":
        files = with_added("prepend", ["<|endoftext|>", "<|user|>"], special=True, rstrip=True)
    else:
        files = with_added("prepend", ["<|user|>"], special=True)
    assert qtool("export", model_with(tmp_path / name, files, family), "-o", "m.gguf").code == 0
    assert llama_cpp_ids("m.gguf", "<|user|>\nhello") == oracle(files)("<|user|>\nhello").input_ids


def test_stripping_that_gguf_cannot_hold_is_reported(qtool, tmp_path):
    model = model_with(tmp_path / "m", with_added("bytes", ["<mark>"], lstrip=True))
    assert "white space beside <mark>" in " ".join(
        qtool("export", model, "-o", "m.gguf", "--json").json["warnings"]
    )


def test_named_templates_and_only_the_true_stop_tokens_are_written(qtool, tmp_path):
    files = make(
        chat_template=[{"name": name, "template": name + CHATML} for name in ("tool_use", "default", "rag")]
    )
    files["generation_config.json"] = dump({"eos_token_id": [START, EOS]})
    assert qtool("export", model_with(tmp_path / "m", files), "-o", "m.gguf").code == 0
    found = fields("m.gguf")
    assert found["tokenizer.chat_template"] == "default" + CHATML
    assert found["tokenizer.chat_template.tool_use"] == "tool_use" + CHATML
    assert found["tokenizer.chat_templates"] == ["rag", "tool_use"]
    assert [found.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")] == [
        EOS,
        START,
        None,
    ]
    assert END not in found["tokenizer.ggml.eos_token_ids"]


@pytest.mark.slow
def test_a_large_tokenizer_makes_no_long_string(qtool, model):
    """@huggingface/gguf reads ahead only 500 kB, and fails on a string that passes what it has read."""
    ballast = random.Random(0).randbytes(1 << 20).hex()
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "ballast": ballast}))
    assert qtool("export", model, "-o", "m.gguf").code == 0
    values = [value if isinstance(value, list) else [value] for value in fields("m.gguf").values()]
    assert max(len(each) for value in values for each in value if isinstance(each, str)) < 500_000
    assert ballast.encode() in NativeModel(Path("m.gguf")).tokenizer_files["tokenizer_config.json"]


@pytest.mark.slow
def test_a_file_whose_zip_is_one_string_still_opens(qtool, model, monkeypatch):
    """The first release wrote it so."""
    monkeypatch.setattr(
        "qtool.formats.gguf.carried.as_strings", lambda files: [b64encode(bundle(files)).decode()]
    )
    add_array = gguf.GGUFWriter.add_array

    def add_value(writer, key, values):
        return writer.add_string(key, *values) if key == "qtool.files" else add_array(writer, key, values)

    monkeypatch.setattr(gguf.GGUFWriter, "add_array", add_value)
    assert qtool("export", model, "-o", "m.gguf").code == 0
    assert isinstance(fields("m.gguf")["qtool.files"], str)
    assert NativeModel(Path("m.gguf")).tokenizer.fingerprint == NativeModel(model).tokenizer.fingerprint


def test_it_names_neither_the_builders_folder_nor_a_calibration_file(qtool, tmp_path):
    home = tmp_path / "someone"
    model = tiny.write(home / "m", num_hidden_layers=1, _name_or_path=str(home / "base"))
    text = home / "someones-notes.txt"
    text.write_text(tiny.prose()[:20_000])
    options = {"groupsize": 32, "calibration_limit": 8, "calibration_seq_length": 128}
    spec = json.dumps({"linear:int4-gptq": options})
    assert qtool("export", model, "--quant", spec, "--calibration", text, "-o", "m.gguf").code == 0
    checkpoint = NativeModel(Path("m.gguf")).checkpoint
    assert checkpoint.manifest.calibration.tokens == 1024
    assert "someone" not in json.dumps(checkpoint.manifest.data())
    assert not any(b"someone" in data for data in [Path("m.gguf").read_bytes(), *checkpoint.carried.values()])


@pytest.mark.parametrize("room", [4_000, 300_000])
def test_no_room_for_the_header_or_the_tensors_is_the_disks_fault(qtool, model, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = qtool("export", model, "-o", "m.gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.refused(3, "no room")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_the_vocabulary_is_not_carried_twice_and_still_comes_back(qtool, model, sentencepiece):
    """The metadata of SentencePiece has scores in the place of merges."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["byte_fallback"] = sentencepiece
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert qtool("export", model, "-o", "m.gguf").code == 0
    read = NativeModel(Path("m.gguf"))
    assert json.loads(read.tokenizer_files["tokenizer.json"]) == tokenizer
    assert not any("Ġthe".encode() in data for data in read.checkpoint.carried.values())
