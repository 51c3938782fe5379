"""Input far beyond anything real is refused by name, and reading a checkpoint runs none of its code."""

import io
import json
import os
import struct
import zipfile
from pathlib import Path

import jinja2
import pytest
import torch

from qtool.errors import InputError
from qtool.spec import parse_spec
from qtool.system import input_limits
from qtool.tokenizers.chat import ChatTemplate
from tests.helpers import tiny

DEEP = "[" * 100 + "]" * 100


def grow(file, size):
    file.touch()
    os.truncate(file, size + 1)


def patterned(model, pattern):
    group = {"targets": [f"re:{pattern}"], "weights": {"num_bits": 4, "strategy": "channel"}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": group},
    }
    tiny.configure(model, quantization_config=settings)
    module = "model.layers.0.self_attn.q_proj"
    packed = {
        f"{module}.weight_packed": torch.ones(64, 12, dtype=torch.int32),
        f"{module}.weight_scale": torch.ones(64, 1),
        f"{module}.weight_shape": torch.tensor([64, 96]),
    }
    tiny.edit(model, lambda tensors: tensors.update(packed))


def bomb(file, name, size):
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, bytes(size + 1))


HOSTILE = {
    "config.json is over 64 MiB": lambda m: grow(m / "config.json", input_limits.JSON_BYTES),
    "qtool.json is over 64 MiB": lambda m: grow(m / "qtool.json", input_limits.JSON_BYTES),
    "tokenizer.json is over 256 MiB": lambda m: grow(m / "tokenizer.json", input_limits.TOKENIZER_BYTES),
    "config.json is nested": lambda m: tiny.configure(m, extra=json.loads(DEEP)),
    "tokenizer_config.json is nested": lambda m: (m / "tokenizer_config.json").write_text("[" * 10**6),
    "not a tokenizer": lambda m: (m / "tokenizer.json").write_text('{"model":' + "[" * 10**6),
    "has the id": lambda m: (m / "generation_config.json").write_text(
        '{"eos_token_id": 99999999999999999999}'
    ),
    "num_hidden_layers": lambda m: tiny.configure(m, num_hidden_layers=10**12),
    "intermediate_size": lambda m: tiny.configure(m, model_type="phi3", intermediate_size=10**9),
    "rms_norm_eps": lambda m: tiny.configure(m, rms_norm_eps=10**400),
    "header": lambda m: (m / "model.safetensors").write_bytes(struct.pack("<Q", 1 << 40) + b"{}"),
    "less its tensors": lambda m: (
        (m / "model.safetensors").unlink(),
        bomb(m / "pytorch_model.bin", "archive/data.pkl", input_limits.JSON_BYTES),
    ),
    "takes too long": lambda m: patterned(m, r"(.|.|.)*\1\d\d\d"),
    "NaN or Infinity": lambda m: (m / "qtool.json").write_text('{"format_version": 1, "a": NaN}'),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", HOSTILE)
def test_a_checkpoint(qtool, model, words, monkeypatch):
    monkeypatch.setattr(input_limits, "PATTERN_SECONDS", 0.1)
    HOSTILE[words](model)
    qtool("generate", model, "--prompt", "a", "--json").refused(2, words)


def test_what_an_artifact_carries(qtool, monkeypatch):
    monkeypatch.setattr(input_limits, "TOKENIZER_BYTES", 1 << 20)
    bomb(buffer := io.BytesIO(), "qtool.json", 1 << 20)
    Path("a.pte").write_bytes(b"\0\0\0\0ET12" + buffer.getvalue())
    qtool("inspect", "a.pte").refused(2, "carries is over 1 MiB")


def test_a_spec(qtool):
    grow(Path("big.json"), input_limits.SPEC_BYTES)
    qtool("export", "--quant", "big.json").refused(2, "over 1 MiB")
    qtool("export", "--quant", '{"a":' + "[" * 10**5).refused(2, "less nesting")
    long = qtool("export", "--quant", {"a" * 10**5: {}})
    assert long.code == 2 and len(long.err) < 2000 and "Valid keys" in long.err
    with pytest.raises(InputError, match="the most is 4096"):
        parse_spec({"overrides": [{"match": "*", "use": None}] * 4097})


def test_text(qtool, model):
    Path("deep.jsonl").write_text('{"text": "a", "b": ' + DEEP + "}")
    qtool("eval", model, "--text", "deep.jsonl").refused(2, "Line 1", "nested")
    qtool("eval", model, "--text", "/dev/zero").refused(2, "binary")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% set r = range(9999) %}" + "{% for a in r %}" * 3 + "{% endfor %}" * 3, "takes over"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "takes over"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** 9 ** 9 }}", "a length over"),
        ("{{ 'abc' * 60000000 }}", "a length over"),
        ("{{ 'a' | center(99999999999) }}", "a length over"),
        (
            "{% set n = namespace(s='a' * 9999999) %}"
            "{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "a length over",
        ),
        ("{% set s = 'a' * 9999999 %}{% for _ in range(9999) %}{{ s }}{% endfor %}", "a length over"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "not valid Jinja"),
        ("a" * (input_limits.TEMPLATE_CHARACTERS + 1), "longer than"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
    ],
    ids=range(12),
)
def test_a_chat_template(template, words, monkeypatch):
    monkeypatch.setattr(input_limits, "TEMPLATE_SECONDS", 0.2 if words == "takes over" else 60)
    with pytest.raises(InputError, match=words):
        ChatTemplate(template, {}).render([], add_generation_prompt=True)


def test_the_watch_on_a_template_changes_no_result():
    source = (
        "{% macro box() %}[{{ caller() }}]{% endmacro %}{% call box() %}{{ 2 ** 3 * 2 }}{% endcall %}"
        "{% filter upper | trim %} a {% endfilter %}{% set b | lower %}B{% endset %}{{ b }}"
        "{% for x in [1, [2], 3] if x != 3 recursive %}"
        "{{ loop(x) if x is iterable else x ~ loop.length }}{% endfor %}"
        "{{ missing or none or '-' * 2 }}{{ 0 and missing.a }}{{ [1, 2] | map('string') | join }}"
    )
    assert (
        ChatTemplate(source, {}).render([], add_generation_prompt=True)
        == jinja2.Template(source).render()
        == "[16]Ab1221--012"
    )


@pytest.mark.slow
def test_code_that_a_checkpoint_names_is_never_imported(qtool, model):
    (model / "custom.py").write_text("open('sprung', 'w')")
    names = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (model / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["custom.T", None]}})
    )
    assert qtool("generate", model, "--quant", "int8", "--prompt", "a").code == 0
    qtool("generate", tiny.configure(model, auto_map=names), "--prompt", "a").refused(2, "auto_map")
    assert not Path("sprung").exists()
