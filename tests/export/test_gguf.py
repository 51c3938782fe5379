"""GGUF files, in llama.cpp. Its programs are looked for on the path."""

import json
import os
import shutil
from pathlib import Path

import pytest

from qtool import hub
from qtool.models.native import NativeModel
from tests.helpers import gguf_files, tiny
from tests.helpers.llama_cpp import needs_llama_cpp, run

TEXT = tiny.prose()[:120]


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", gguf_files.NATIVE)
def test_each_family_gives_our_logits(qtool, tmp_path, name):
    model = gguf_files.write(tmp_path / "m", name)
    spec = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8}}
    spec["overrides"] = [
        {"match": "*.down_proj", "use": {"linear:int3": {"symmetric": False, "groupsize": 0}}}
    ]
    for path, options, limit in (("float.gguf", [], 0.004), ("int4.gguf", ["--quant", spec], 0.04)):
        assert qtool("export", model, *options, "-o", path).code == 0
        ids, logits = run(path, TEXT)
        expected = tiny.logits(Path(path) if options else model, ids)[-1]
        assert ids == NativeModel(model).tokenizer.encode(TEXT) and len(ids) > 32
        assert (logits - expected).norm() < limit * expected.norm()


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "release, rows",
    [
        pytest.param("llama3", 128256, marks=pytest.mark.thorough),
        ("llama2", 32000),
        ("llama2 as JSON", 32000),
        ("smollm2", 49152),
    ],
)
def test_real_tokenizers_give_our_tokens(qtool, tmp_path, release, rows):
    if not (data := os.environ.get("QTOOL_TEST_DATA")):
        pytest.skip("QTOOL_TEST_DATA is not set")
    model = tiny.write(
        tmp_path / "m", vocab_size=rows, hidden_size=32, num_hidden_layers=1, eos_token_id=None
    )
    for file in [*model.glob("tokenizer*"), model / "chat_template.jinja", model / "generation_config.json"]:
        file.unlink()
    if release == "smollm2":
        for file in hub.resolve("smollm2-135m").path.glob("tokenizer*"):
            shutil.copyfile(file, model / file.name)
    else:
        shutil.copyfile(Path(data, "tokenizers", release[:6], "tokenizer.model"), model / "tokenizer.model")
    if "JSON" in release:
        from transformers import LlamaTokenizer

        LlamaTokenizer.from_pretrained(model, add_bos_token=True, legacy=True).save_pretrained(model)
        (model / "tokenizer.model").unlink()
    assert qtool("export", model, "-o", "m.gguf").code == 0
    text = TEXT + "  It's 12345 o'clock\n\n\tin 東京 🦙, naïvely"
    assert run("m.gguf", text)[0] == NativeModel(model).tokenizer.encode(text)


def test_it_carries_the_template_and_every_stop_token(qtool, model):
    import gguf

    assert qtool("export", model, "--quant", "int4", "-o", "m.gguf").code == 0
    fields = {name: field.contents() for name, field in gguf.GGUFReader("m.gguf").fields.items()}
    assert (
        fields["tokenizer.chat_template"] == tiny.TEMPLATE
        and fields["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    )
    assert [fields[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot")] == [
        tiny.END,
        tiny.SECOND_END,
    ]
    os.truncate("m.gguf", Path("m.gguf").stat().st_size - 5000)
    qtool("generate", "m.gguf", "--prompt", "a").refused(2, "cut short")


def test_an_unknown_way_to_split_text_is_never_guessed(qtool, model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"]["add_prefix_space"] = True
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = qtool("export", model, "--quant", "desktop", "-o", "m.gguf")
    result.refused(2, "splits text")
    assert "Quantizing" not in result.err


@pytest.mark.parametrize(
    "family, words",
    [("gemma2", "query_pre_attn_scalar"), ("gemma3_text", "layer_types"), ("smollm3", "no_rope_layers")],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(qtool, tmp_path, family, words):
    qtool("export", tiny.family(tmp_path / "m", family), "-o", "m.gguf").refused(2, words)


def test_a_window_that_llama_cpp_lacks_bounds_the_context(qtool, tmp_path):
    result = qtool("export", tiny.family(tmp_path / "m", "mistral"), "-o", "m.gguf", "--json").json
    assert "context is 9 tokens" in result["warnings"][0]
