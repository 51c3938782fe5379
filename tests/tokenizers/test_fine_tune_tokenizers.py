"""A fine-tune's tokenizer and stop tokens, as they load and as outputs carry them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qtool.models.native import NativeModel
from qtool.runtime.sampling import Sampler
from qtool.tokenizers import load
from tests.helpers import tiny
from tests.helpers.tiny_tokenizers import CHAT, CHATML, END, EOS, START, dump, make, user, vocabulary, write

TOOLS = [{"type": "function", "function": {"name": "tides"}}]
TOOL_USE = "{{ tools | tojson }}" + CHATML


def model_with(folder, files, **config):
    tiny.write(folder, num_hidden_layers=1, **{"eos_token_id": EOS} | config)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    return write(folder, files)


def adapter_with(folder, files):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    write(folder, files | {"adapter_config.json": dump(settings)})
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{stem}.lora_A.weight": torch.ones(2, 96), f"{stem}.lora_B.weight": torch.zeros(64, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def stops(*ids):
    return {"generation_config.json": dump({"eos_token_id": list(ids)})}


def as_set(ids):
    return set(ids) if isinstance(ids, list) else {ids}


def transformers_stops(folder):
    return as_set(tiny.transformers_model(folder).generation_config.eos_token_id)


def assert_every_output_stops_at(qtool, source, expected):
    """The source is the arguments that name a model."""
    import gguf

    assert qtool("export", *source, "--format", "hf", "-o", "hf").code == 0
    assert qtool("quantize", *source, "--quant", "int8", "-o", "int8").code == 0
    assert qtool("export", *source, "-o", "m.gguf").code == 0
    assert transformers_stops("hf") == expected
    for output in ("hf", "int8", "m.gguf"):
        opened = NativeModel(Path(output))
        assert opened.tokenizer.stop_ids == expected
        assert as_set(opened.checkpoint.config["eos_token_id"]) <= expected
        assert load(opened.tokenizer_files).stop_ids == expected  # A .so or .pte carries these.
    found = gguf.GGUFReader("m.gguf").fields
    keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
    assert {found[key].contents() for key in keys if key in found} == expected


@pytest.mark.slow
@pytest.mark.parametrize("base_stops", [{}, stops(EOS, 9)])
@pytest.mark.parametrize("option", ["--adapter", "--tokenizer-path"])
def test_a_new_eos_stops_as_after_trainers_alignment(qtool, tmp_path, oracle, option, base_stops):
    from transformers.trainer_utils import align_special_tokens

    base = model_with(tmp_path / "base", make(chat_template=None) | base_stops)
    files = make(eos_token="<|im_end|>")
    trained = tiny.transformers_model(base)
    align_special_tokens(trained, oracle(files))
    expected = as_set(trained.generation_config.eos_token_id)
    assert {END, EOS} <= expected
    assert_every_output_stops_at(qtool, [base, option, adapter_with(tmp_path / "lora", files)], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved, expected",
    [
        (make() | stops(END), {END}),
        (make(), {EOS, 9}),
        ({"generation_config.json": dump({"max_new_tokens": 5})}, {EOS, 9}),
    ],
)
def test_an_adapters_own_generation_config_wins_if_it_names_stops(qtool, tmp_path, saved, expected):
    base = model_with(tmp_path / "base", make() | stops(EOS, 9))
    assert_every_output_stops_at(qtool, [base, "--adapter", adapter_with(tmp_path / "lora", saved)], expected)


@pytest.mark.slow
def test_a_full_fine_tune_gains_no_stop_from_its_tokenizer_template_or_config(qtool, tmp_path):
    model = model_with(tmp_path / "m", make(eos_token="<|im_start|>") | stops(EOS), eos_token_id=7)
    assert_every_output_stops_at(qtool, [model], transformers_stops(model))
    result = qtool("export", model, "--format", "hf", "-o", "again", "--json").json
    assert f"add {START} to eos_token_id" in " ".join(result["warnings"])
    assert NativeModel(model).tokenizer.chat_stop_ids == {EOS, START, END}


def test_only_a_chat_also_stops_at_the_end_of_a_turn(qtool, tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda self, logits: END)
    command = ["generate", model_with(tmp_path / "m", make() | stops(EOS)), "--prompt", "a", "--json"]
    plain = qtool(*command, "--max-new-tokens", 2).json["samples"][0]
    chat = qtool(*command, "--max-new-tokens", 2, "--chat").json["samples"][0]
    assert (plain["tokens"], plain["stop_reason"]) == ([END, END], "max_new_tokens")
    assert (chat["tokens"], chat["stop_reason"]) == ([], "stop_token")


STALE = {
    "special_tokens_map.json": dump({"eos_token": "</s>"}),
    "added_tokens.json": dump({"<stale>": 400}),
    "chat_template.jinja": b"stale",
    "additional_chat_templates/tool_use.jinja": b"stale",
}


@pytest.mark.slow
@pytest.mark.parametrize("template", [CHATML, None])
def test_an_adapters_whole_tokenizer_takes_nothing_from_the_base(qtool, tmp_path, spm, template):
    from transformers import AutoTokenizer

    base = model_with(tmp_path / "base", make("prepend") | STALE | {"tokenizer.model": spm})
    saved = make(eos_token="<|im_end|>", chat_template=template, tokenizer_class="PreTrainedTokenizerFast")
    adapter = adapter_with(tmp_path / "lora", saved)
    assert qtool("export", base, "--adapter", adapter, "--format", "hf", "-o", "out").code == 0
    expected = AutoTokenizer.from_pretrained(adapter)
    found = AutoTokenizer.from_pretrained("out")
    assert found.get_vocab() == expected.get_vocab()
    assert (found.eos_token, found.chat_template) == (expected.eos_token, expected.chat_template)
    assert NativeModel(base, adapter=adapter).tokenizer.encode("a <stale>") == expected("a <stale>").input_ids
    assert not Path("out/tokenizer.model").exists()


def test_an_adapters_sentencepiece_model_is_not_hidden_by_the_bases_json(tmp_path, spm):
    saved = {"tokenizer.model": spm, "tokenizer_config.json": b"{}"}
    model = NativeModel(model_with(tmp_path / "base", make()), adapter=adapter_with(tmp_path / "lora", saved))
    assert model.tokenizer.fingerprint == load(saved).fingerprint


def test_an_adapter_with_only_settings_keeps_the_bases_vocabulary_and_template(tmp_path):
    saved = {"tokenizer_config.json": dump({"eos_token": "<|im_end|>", "bos_token": "<s>"})}
    model = NativeModel(model_with(tmp_path / "base", make()), adapter=adapter_with(tmp_path / "lora", saved))
    assert model.tokenizer.encode_chat(CHAT) == load(make()).encode_chat(CHAT)
    assert model.tokenizer.stop_ids == {END, EOS}


@pytest.mark.slow
def test_named_templates_survive_each_output_and_are_in_json_too(qtool, tmp_path, oracle):
    files = make(chat_template=None) | {
        "chat_template.jinja": CHATML.encode(),
        "additional_chat_templates/tool_use.jinja": TOOL_USE.encode(),
    }
    expected = oracle(files).apply_chat_template(CHAT, TOOLS, add_generation_prompt=True, return_dict=False)
    assert qtool("quantize", model_with(tmp_path / "m", files), "--quant", "int8", "-o", "int8").code == 0
    assert qtool("export", "int8", "-o", "m.gguf").code == 0
    assert qtool("export", "m.gguf", "--format", "hf", "-o", "hf").code == 0
    assert Path("hf/additional_chat_templates/tool_use.jinja").read_text() == TOOL_USE
    only_json = {name: Path("hf", name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    assert load(only_json).encode_chat(CHAT, tools=TOOLS) == expected


def test_no_file_that_an_output_carries_names_a_local_path(qtool, tmp_path):
    home = "/home/someone/run"
    leaks = {"name_or_path": "someone/run", "vocab_file": f"{home}/v", "trainer": [{"outputs": [home]}]}
    files = make(extra_special_tokens=["/think"], **leaks)
    files["generation_config.json"] = dump({"eos_token_id": EOS, "_name_or_path": home})
    model = model_with(tmp_path / "m", files, _name_or_path=home)
    assert qtool("export", model, "--format", "hf", "-o", "hf").code == 0
    assert qtool("export", model, "-o", "m.gguf").code == 0
    carried = [
        *(file.read_bytes() for file in Path("hf").iterdir()),
        *NativeModel(Path("m.gguf")).checkpoint.carried.values(),
        *NativeModel(model).tokenizer_files.values(),  # A .so or .pte carries these.
    ]
    assert not any(b"someone" in data for data in carried)
    assert "/think" in NativeModel(Path("hf")).tokenizer.controls


def saved_by_version_5(folder, kind):
    """Save a tokenizer as transformers 5 does, with a new special token and no BOS."""
    import transformers

    if kind == "generic":
        seed = write(folder / "seed", make(post=None))
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(seed)
    else:
        model = vocabulary("metaspace")["model"]
        merges = [tuple(pair) for pair in model["merges"]]
        name, _, option = kind.partition(" with ")
        options = {option: True} if option else {}
        tokenizer = getattr(transformers, name)(
            vocab=model["vocab"], merges=merges, bos_token="<s>", **options
        )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>", "<tool>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(model_with(folder / "m", {}))
    return folder / "m"


ENCODE = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("out")
text, messages = json.load(sys.stdin)
chat = tokenizer.apply_chat_template(messages, return_dict=False)
print(json.dumps([transformers.__version__[0], dict(tokenizer(text)), chat]))
"""
KINDS = ["generic", "LlamaTokenizer", "LlamaTokenizer with add_prefix_space", "GemmaTokenizer"]
TEXT = "hello <tool> the fox</s>dog"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_saved_by_version_5_is_written_for_version_4_too(qtool, tmp_path, kind):
    from transformers import AutoTokenizer

    model = saved_by_version_5(tmp_path, kind)
    assert qtool("export", model, "--format", "hf", "-o", "out").code == 0
    config = json.loads(Path("out/tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == (kind if kind.endswith("Tokenizer") else "PreTrainedTokenizerFast")
    assert "<tool>" in config["additional_special_tokens"] and "extra_special_tokens" not in config
    source = AutoTokenizer.from_pretrained(model)
    assert AutoTokenizer.from_pretrained("out")(TEXT) == source(TEXT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_4_gives_the_same_ids(qtool, tmp_path, kind):
    from transformers import AutoTokenizer

    if not (packages := os.environ.get("QTOOL_TEST_TRANSFORMERS4")):
        pytest.skip("Set QTOOL_TEST_TRANSFORMERS4 to a folder made by pip install --target 'transformers<5'")
    model = saved_by_version_5(tmp_path, kind)
    assert qtool("export", model, "--format", "hf", "-o", "out").code == 0
    printed = subprocess.check_output(
        [sys.executable, "-c", ENCODE],
        input=json.dumps([TEXT, user("fox")]),
        env={**os.environ, "PYTHONPATH": packages, "USE_TORCH": "0"},
        text=True,
    )
    source = AutoTokenizer.from_pretrained(model)
    chat = source.apply_chat_template(user("fox"), return_dict=False)
    assert json.loads(printed) == ["4", dict(source(TEXT)), chat]


@pytest.mark.parametrize("name, add_bos", [("Qwen2Tokenizer", False), ("GPT2Tokenizer", True)])
@pytest.mark.parametrize("owner", ["model", "adapter"])
def test_vocab_and_merges_give_the_ids_of_transformers(tmp_path, name, add_bos, owner):
    from transformers import AutoTokenizer

    pieces = vocabulary()["model"]
    added = {START: {"content": "<|im_start|>", "special": True}, len(pieces["vocab"]): {"content": "<tide>"}}
    config = {"tokenizer_class": name, "add_bos_token": add_bos, "added_tokens_decoder": added}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "</s>"}
    files = {
        "vocab.json": dump(pieces["vocab"]),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, pieces["merges"])]).encode(),
        "tokenizer_config.json": dump(config),
    }
    theirs = AutoTokenizer.from_pretrained(write(tmp_path / "tokenizer", files))
    if owner == "model":
        model = NativeModel(model_with(tmp_path / "m", files))
    else:
        model = NativeModel(
            model_with(tmp_path / "m", make()), adapter=adapter_with(tmp_path / "lora", files)
        )
    text = "<|im_start|>The quick fox'S 12345 cafe\u0301s,\n\n  <tide> jumps</s>"
    expected = theirs(text).input_ids
    assert model.tokenizer.encode(text) == expected
    assert load({"tokenizer.json": model.standard_files["tokenizer.json"]}).encode(text) == expected
