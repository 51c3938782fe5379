"""Seeded fuzzing of the parsers that we wrote. Anything but a result or a QtoolError is a fault.

QTOOL_FUZZ=N runs N times as many cases.
"""

import copy
import io
import json
import os
import random
import signal
import struct
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qtool import api, tokenizers
from qtool.data import read_documents, sequences
from qtool.errors import QtoolError
from qtool.formats import artifact
from qtool.models.families import read_config
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.structure import linear_infos
from qtool.quantize.plan import make_plan
from qtool.spec import load_spec, parse_spec
from tests.helpers import layouts, tiny
from tests.helpers.paths import STORED

ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    3,
    7,
    32,
    2**31,
    10**30,
    0.5,
    -1e-300,
    1e300,
    float("nan"),
    "",
    "a",
    "*",
    "re:(",
    "\0",
    "\ud800",
    "../x",
]
ODD += [[], [None], [[]], [-1], ["a", 1], {}, {"a": None}, {"": {}}]
PIECES = [
    *(bytes([byte]) for byte in b"{}[]<>\"'\\,:/*#%\n\0\xff-9"),
    b"\xff" * 8,
    b"\0" * 8,
    b"{{",
    b"{%",
    b"\xef\xbb\xbf",
]
SPEC = {
    "linear:int4-gptq": {
        "groupsize": 32,
        "percdamp": 0.1,
        "calibration_tasks": ["a/b"],
        "node_type": "!output",
    },
    "embedding": {"bitwidth": 8},
    "kv_cache": {"dtype": "fp8"},
    "precision": {"dtype": "bf16"},
    "overrides": [{"match": "*.0.*", "use": {"linear:fp8": {"activations": "static"}}}],
}


def mutated_value(value, rng):
    """With one or two of its parts replaced, dropped, or given the value of another."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2])):
        parent = value
        while parent:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
                parent[key] = copy.deepcopy(rng.choice(ODD))
                if rng.random() < 0.15:
                    del parent[key]
                break
            parent = parent[key]
    return value


def mutated_bytes(data, rng, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, piece = (
            rng.randrange(min(len(data), reach or len(data)) + 1),
            rng.choice([*PIECES, rng.randbytes(1)]),
        )
        data[at : at + rng.choice([0, 9, *[len(piece)] * 6])] = piece
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


@contextmanager
def case(what):
    def hang(*_):
        pytest.fail("It hangs.")

    usual = signal.signal(signal.SIGVTALRM, hang)
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)  # of CPU time, which a busy machine does not stretch
    try:
        with suppress(QtoolError):
            yield
    except BaseException as error:
        error.add_note(f"The input: {what!r:.3000}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def fuzz(count, mutate, use):
    """Some cases must get through and some be refused, or else the fuzzing would have reached nothing."""
    passed, count = 0, count * int(os.environ.get("QTOOL_FUZZ", 1))
    for seed in range(count):
        with case(given := mutate(random.Random(seed))):
            use(given)
            passed += 1
    assert 0 < passed < count


def fuzz_file(count, file, use, part=None):
    """A JSON file's values, or those of one part of it."""
    clean = json.loads(file.read_bytes())

    def write(value):
        file.write_text(json.dumps(clean | {part: value} if part else value))
        use()

    fuzz(count, lambda rng: mutated_value(clean[part] if part else clean, rng), write)


def read_all(path, **options):
    model = NativeModel(path, **options)
    for name in model.checkpoint:
        if "layers.1" not in name:
            model.checkpoint[name]
    return model


def test_specs(model):
    linears, text = linear_infos(NativeModel(model).config), json.dumps(SPEC).encode()
    fuzz(400, lambda rng: mutated_value(SPEC, rng), lambda data: make_plan(parse_spec(data), linears))
    auto = {"linear:auto": {"size": "5GiB", "method": "gptq"}, "head": {"groupsize": 0}}
    fuzz(100, lambda rng: mutated_value(auto, rng), lambda data: make_plan(parse_spec(data), linears))
    fuzz(
        400,
        lambda rng: mutated_bytes(text, rng),
        lambda data: load_spec(data.decode(errors="surrogateescape")),
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_configs(tmp_path, family):
    stretched = {
        "llama": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
        "qwen2": {
            "type": "yarn",
            "factor": 4,
            "original_max_position_embeddings": 64,
            "mscale": 1,
            "beta_fast": 9,
        },
    }
    clean = json.loads((tiny.family(tmp_path / "m", family) / "config.json").read_text())
    clean = {"rope_theta": 500.0, "rope_scaling": stretched.get(family)} | clean
    fuzz(
        150,
        lambda rng: mutated_value(clean, rng),
        lambda config: RopeTables(read_config(config), 4, torch.device("cpu")),
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "modelopt"])
def test_quantization_settings(model, tmp_path, format):
    spec = {"linear:fp8": {}} if format == "modelopt" else {"linear:int4": {"symmetric": False}}
    out = api.export(model, spec, tmp_path / "out", format=format).path
    for name in ("quantize_config.json", "hf_quant_config.json"):
        (out / name).unlink(missing_ok=True)
    fuzz_file(40, out / "config.json", lambda: read_all(out), "quantization_config")


@pytest.mark.slow
def test_manifests_and_indexes(qtool, model):
    out, clean = api.quantize(model, "int4", "out").path, Path("out/qtool.json").read_bytes()

    def use():
        result = qtool("inspect", out, *["--json"] * (len(Path("out/qtool.json").read_bytes()) % 2))
        assert result.code in (0, 2), result.err
        assert api.export(out, format="hf", force=True).fallbacks is not None

    fuzz_file(25, out / "qtool.json", use)
    (out / "qtool.json").write_bytes(clean)
    fuzz_file(40, out / "model.safetensors.index.json", lambda: NativeModel(out))


@pytest.mark.slow
def test_headers(model):
    data = (file := model / "model.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]

    def use(header):
        text = json.dumps(header).encode()
        file.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
        read_all(model)

    fuzz(150, lambda rng: mutated_value(json.loads(data[8:end]), rng), use)


@pytest.mark.slow
def test_metas_params_and_pickles(model, tmp_path):
    folder = layouts.meta(model, tmp_path / "meta")
    clean = (folder / "params.json").read_bytes()
    fuzz_file(40, folder / "params.json", lambda: NativeModel(folder))
    (folder / "params.json").write_bytes(clean)
    data = (file := folder / "consolidated.00.pth").read_bytes()
    fuzz(
        40,
        lambda rng: mutated_bytes(data, rng, 4000),
        lambda given: (file.write_bytes(given), read_all(folder)),
    )


@pytest.mark.slow
def test_adapters(model, tmp_path):
    (folder := tmp_path / "lora").mkdir()
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    save_file(
        {name.format("A"): torch.ones(2, 96), name.format("B"): torch.ones(64, 2)},
        folder / "adapter_model.safetensors",
    )
    settings = {
        "r": 2,
        "lora_alpha": 4,
        "peft_type": "LORA",
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {},
    }
    (file := folder / "adapter_config.json").write_text(json.dumps(settings | {"init_lora_weights": True}))
    fuzz_file(60, file, lambda: read_all(model, adapter=folder))


@pytest.mark.slow
def test_rows(model, tmp_path):
    tokenizer, file = NativeModel(model).tokenizer, tmp_path / "rows.jsonl"
    rows = [
        {"text": "a"},
        {"messages": [{"role": "user", "content": [{"text": "a"}], "name": "b"}]},
        {"conversations": [{"from": "gpt", "value": "a"}]},
        {"input_ids": [1, 2], "attention_mask": [1, 0]},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "system": "f"},
        {"prompt": [{"role": "user", "content": "a"}], "chosen": "b", "chat_template_kwargs": {"c": 1}},
        {"conversations": [{"from": "function_call", "value": '{"name": "a"}'}], "tools": '[{"name": "a"}]'},
    ]

    def use(data):
        file.write_bytes(data)
        [list(sequences(document, tokenizer, 8)) for document in read_documents(file, 64)]

    def saved(rows):
        return "\n".join(map(json.dumps, rows)).encode()

    fuzz(200, lambda rng: saved(mutated_value(rows, rng)), use)
    fuzz(200, lambda rng: mutated_bytes(saved(rows), rng), use)


@pytest.mark.slow
def test_tokenizer_settings_and_templates(model):
    files = tokenizers.read_files(model)
    settings = {
        "eos_token": {"content": "<|end|>"},
        "bos_token": "<|start|>",
        "add_bos_token": True,
        "added_tokens_decoder": {"500": {"content": "<a>", "special": True}},
        "additional_special_tokens": ["<b>"],
        "chat_template": [{"name": "default", "template": "a"}],
    }

    def use(changed):
        tokenizer = tokenizers.load(files | changed)
        tokenizer.decode(
            [*tokenizer.encode_chat([{"role": "user", "content": "a<|end|>"}]), *tokenizer.stop_ids]
        )

    fuzz(100, lambda rng: {"tokenizer_config.json": json.dumps(mutated_value(settings, rng)).encode()}, use)
    fuzz(100, lambda rng: {"chat_template.jinja": mutated_bytes(tiny.TEMPLATE.encode(), rng)}, use)


def elf(payload):
    """The least that holds a section."""
    names = b"\0.qtool\0"
    sections = struct.pack("<I20xQQ", 0, 64, len(names)) + struct.pack(
        "<I20xQQ", 1, 64 + len(names), len(payload)
    )
    head = b"\x7fELF".ljust(0x28, b"\0") + struct.pack("<Q10xHHH", 64 + len(names) + len(payload), 40, 2, 0)
    return head + names + payload + sections


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["so", "pt2", "pte"])
def test_what_artifacts_carry(tmp_path, kind):
    files, file = {"qtool.json": b'{"format_version": 1}', "a": b"b"}, tmp_path / f"a.{kind}"
    data = elf(artifact.bundle(files))
    if kind == "pt2":
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("model/a.so"), data)
        data = buffer.getvalue()
    if kind == "pte":
        file.write_bytes(b"\0\0\0\0ET12")
        artifact.append(file, files)
        data = file.read_bytes()

    def use(given):
        file.write_bytes(given)
        if found := artifact.read(file):
            with suppress(QtoolError):
                artifact.check_whole(found)

    fuzz(400, lambda rng: mutated_bytes(data, rng), use)


def test_gguf(tmp_path):
    data, file = (STORED / "v1/model.gguf").read_bytes(), tmp_path / "a.gguf"
    fuzz(
        20,
        lambda rng: mutated_bytes(data, rng, rng.choice([1200, len(data) // 2])),
        lambda given: (file.write_bytes(given), read_all(file)),
    )
