"""qtool's MLX folders in mlx-lm's build for the CPU, and mlx-lm's own folders in qtool."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qtool import api
from qtool.models.native import NativeModel
from tests.helpers import architectures, families, tiny, wrappers
from tests.helpers.distances import distance
from tests.helpers.paths import OTHERS
from tests.helpers.quantized_sources import config_of, tensors_in

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IDS = tiny.IDS[:24]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
RTN = {"method": "rtn"}
NOISE = 2e-4  # mlx-lm rounds the factor of Gemma 3's embedding to bfloat16.
EVERY_GRID = {
    "linear:affine4": RTN,
    "embedding": {"bitwidth": 6},
    "overrides": [
        {"match": f"model.layers.{module}", "use": use}
        for module, use in {
            "0.self_attn.q_proj": {"linear:affine2": RTN | {"groupsize": 32}},
            "0.self_attn.k_proj": {"linear:affine3": RTN | {"groupsize": 128}},
            "0.self_attn.v_proj": {"linear:affine5": RTN},
            "0.self_attn.o_proj": {"linear:affine8": RTN},
            "0.mlp.gate_proj": {"linear:mxfp4": RTN},
            "0.mlp.up_proj": {"linear:nvfp4": RTN},
            "0.mlp.down_proj": None,
            "1.self_attn.q_proj": {"linear:int8": {"symmetric": True, "groupsize": 0}},
            "1.self_attn.k_proj": {"linear:int5": {"symmetric": True}},
            "1.self_attn.v_proj": {"linear:int6": {"symmetric": False}},
        }.items()
    ],
}
WIDE = {"hidden_size": 128}  # mlx-lm rounds a router in groups of 64.
# The tiny models' usual settings include some that mlx-lm lacks. These bring each within what it runs.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
SHORT = tiny.FAMILIES["phi3"]["rope_scaling"] | {"short_factor": [1, 2, 3, 5, 8, 9, 9, 9]}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
NATIVE = {
    "llama": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}},
    "mistral": {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}},
    "qwen3": NO_WINDOW,
    "gemma2": {"sliding_window": 256},
    "gemma3_text": {},
    "phi3": NO_WINDOW | {"rope_scaling": SHORT | {"long_factor": SHORT["short_factor"]}},
    "granite": {},
    "smollm3": {},
}
VIEWED = {name: {} for name in (*families.NAMES, *families.OTHER_WRAPPERS)} | {
    "qwen3_moe_mixed": NO_WINDOW,
    "mixtral": NO_WINDOW,
    "gpt_oss": {"rope_scaling": families.TEXT_MODELS["gpt_oss"]["rope_scaling"] | {"truncate": True}},
}
VIEWED["lfm2_biased"] = {"tie_embedding": True}
# With these settings, mlx-lm reads the configs of the models with towers as they are.
WRAPPED = {
    "qwen3_5": {"full_attention_interval": 2},
    "gemma4": {},
    "mistral3": {"rms_norm_eps": 1e-6},
    "mistral3_ministral3": {"rms_norm_eps": 1e-5},
}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
OTHER_FAMILIES = {
    **{name: {} for name in ("cohere", "gemma", "olmo2", "phi", "seed_oss", "starcoder2")},
    "stablelm": {"partial_rotary_factor": 0.25},
    "cohere2": {"sliding_window_pattern": 2},
    "exaone4": {
        "sliding_window_pattern": None,
        "sliding_window": None,
        "rope_scaling": None,
        "layer_types": ["full_attention"] * 2,
    },
    "olmoe": ROUTED,
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 64},
    "qwen3_next": ROUTED
    | architectures.SETTINGS["qwen3_5_text"]
    | {"shared_expert_intermediate_size": 64, "full_attention_interval": 2, "partial_rotary_factor": 0.25},
}


def in_mlx(jobs):
    """Return mlx-lm's logits for each job of run_mlx.py."""
    if find_spec("mlx_lm") is None:
        pytest.skip("mlx-lm is not installed")
    command = [sys.executable, OTHERS / "run_mlx.py", json.dumps(IDS), json.dumps(jobs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return [torch.from_numpy(np.load(f"{job['folder']}.npy")) for job in jobs]


def write(folder, family, dtype=torch.float32):
    if family in NATIVE:
        return tiny.family(folder / family, family, dtype, **SIZES | NATIVE[family])
    return families.write(folder / family, family, dtype, **WIDE | VIEWED[family])


def exported(source, spec=None, suffix="ours"):
    return api.export(
        source, spec, source.with_name(f"{source.name}-{suffix}"), consumer="mlx", verify=False
    ).path


def distances(folders, theirs):
    return {
        folder.name: distance(tiny.logits(folder, IDS), each)
        for folder, each in zip(folders, theirs, strict=True)
    }


def test_mlx_lm_gives_our_logits_and_we_give_its(tmp_path):
    llama = write(tmp_path, "llama")
    hybrid = families.write(tmp_path / "hybrid", "qwen3_5_moe", **WIDE, full_attention_interval=2)
    ours = [exported(llama, EVERY_GRID), exported(hybrid, {"linear:affine4": RTN})]
    options = {"quantize": True, "q_group_size": 32, "quant_predicate": "mixed_3_6"}
    jobs = [{"folder": folder} for folder in ours]
    jobs += [{"folder": tmp_path / "llama-theirs", "source": llama} | options]
    jobs += [{"folder": tmp_path / "hybrid-theirs", "source": hybrid, "quantize": True, "q_group_size": 32}]
    folders = [job["folder"] for job in jobs]

    found = distances(folders, in_mlx(jobs))

    assert max(found.values()) < NOISE, found
    settings = config_of(ours[0])["quantization"]
    modes = [settings, *(each for each in settings.values() if isinstance(each, dict))]
    assert {each["bits"] for each in modes} == {2, 3, 4, 5, 6, 8}
    assert {each["mode"] for each in modes} == {"affine", "mxfp4", "nvfp4"}
    assert "model.embed_tokens.scales" in tensors_in(ours[0])
    assert {scheme.bits for scheme in NativeModel(folders[2]).schemes.values()} == {3, 6}
    floats = api.export(folders[3], output=tmp_path / "floats", format="hf", verify=False).path
    assert distance(families.logits(floats, IDS), tiny.logits(folders[3], IDS)) < NOISE


@pytest.mark.thorough
def test_every_family_is_right_in_mlx_lm(tmp_path):
    """A float folder is judged by transformers' logits for its source, so that its config is judged too."""
    sources = [write(tmp_path, family) for family in (*NATIVE, *VIEWED)]
    floats = [exported(source, suffix="floats") for source in sources]
    quantized = [exported(source, {"linear:affine4": RTN, "embedding": {}}) for source in sources]

    theirs = in_mlx([{"folder": folder} for folder in (*floats, *quantized)])

    found = distances([*floats, *quantized], theirs)
    for source, each in zip(sources, theirs, strict=False):
        judge = tiny.transformers_logits if source.name in NATIVE else families.logits
        found[source.name] = distance(each, judge(source, IDS))
    assert not {name: each for name, each in found.items() if each > NOISE}


@pytest.mark.thorough
def test_every_mode_that_mlx_lm_writes(tmp_path):
    llama = write(tmp_path, "llama", torch.bfloat16)
    jobs = [{"q_bits": bits, "q_group_size": size} for bits, size in ((2, 32), (5, 128), (8, 64))]
    jobs += [{"q_mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")]
    jobs = [job | {"source": llama, "quantize": True} for job in jobs]
    jobs = [job | {"folder": tmp_path / str(index)} for index, job in enumerate(jobs)]
    for job, theirs in zip(jobs, in_mlx(jobs), strict=True):
        model = api.export(job["folder"], output=f"{job['folder']}-hf", format="hf", dtype="float32").path
        assert distance(tiny.transformers_logits(model, IDS), theirs) < NOISE, job


@pytest.mark.thorough
def test_the_decoders_families_are_read_as_mlx_lm_converts_them(tmp_path):
    """mlx-lm takes a config as it is, so qtool first writes out each text model's in full."""
    sources = [exported(write(tmp_path, family)) for family in (*NATIVE, *VIEWED) if family not in WRAPPED]
    gemma3 = wrappers.write(tmp_path / "gemma3", "gemma3")
    pattern = {"sliding_window_pattern": 2, "layer_types": ["sliding_attention", "full_attention"]}
    sources.append(
        tiny.configure(gemma3, vocab_size=512, text_config=config_of(gemma3)["text_config"] | pattern)
    )
    for name, settings in WRAPPED.items():
        sources.append(tiny.configure(families.write(tmp_path / name, name, **settings), vocab_size=512))
    options = {"quantize": True, "q_group_size": 32}
    jobs = [{"source": source, "folder": f"{source}-theirs"} | options for source in sources]
    folders = [Path(job["folder"]) for job in jobs]
    found = distances(folders, in_mlx(jobs))
    assert not {name: each for name, each in found.items() if each > NOISE}


@pytest.mark.thorough
def test_other_families_come_back_from_mlx_lm_with_their_own_tensors(tmp_path):
    sources = []
    for family, settings in OTHER_FAMILIES.items():
        config = AutoConfig.for_model(family, **architectures.SIZES | settings)
        source = tmp_path / family
        architectures.randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(source)
        sources.append(tiny.configure(architectures.add_tokenizer(source), rope_theta=1e4, **settings))
    options = {"quantize": True, "q_bits": 8, "q_group_size": 32}
    in_mlx([{"source": source, "folder": f"{source}-theirs"} | options for source in sources])
    for source in sources:
        floats = api.export(f"{source}-theirs", output=f"{source}-floats", format="hf", verify=False).path
        found = tensors_in(floats)
        for name, expected in tensors_in(source).items():
            assert distance(found[name], expected) < 0.01, (source.name, name)


def test_a_spec_that_leaves_it_open_gets_the_affine_grid_exactly(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", dtype=torch.bfloat16, **SIZES)
    (model / "LICENSE").write_text("Terms")
    spec = {"linear:int4-gptq": {"calibration_limit": 4, "calibration_seq_length": 64}}
    command = ("export", model, "--quant", spec, "--for", "mlx", "-o", "out", "--json")
    estimate = qtool(*command, "--dry-run").json["estimated_bytes"]
    result = qtool(*command).json
    assert result["verification"]["distance_weights"] == 0 and not result["warnings"]
    assert config_of("out")["quantization"] == {"group_size": 64, "bits": 4, "mode": "affine"}
    layers = json.loads(Path("out/qtool.json").read_text())["layers"]
    assert {layer["scheme"] for layer in layers.values()} == {"affine4-g64"}
    assert tensors_in("out")["model.layers.0.mlp.up_proj.biases"].dtype == torch.bfloat16
    assert Path("out/LICENSE").read_text() == "Terms"
    assert qtool("inspect", "out", "--json").json["format"] == "mlx"
    assert 0.95 < sum(file.stat().st_size for file in Path("out").iterdir()) / estimate <= 1


@pytest.mark.parametrize(
    "family, changes, words",
    [
        ("qwen2", {}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "RoPE (linear)"),
        ("gemma2", {"tie_word_embeddings": False}, "head"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_what_mlx_lm_would_pass_over_is_refused(qtool, tmp_path, family, changes, words):
    model = tiny.family(tmp_path / "m", family, **changes)
    qtool("export", model, "--quant", "int4", "--for", "mlx", "--dry-run").refused(
        2, "mlx-lm cannot run", words
    )


def test_a_window_that_mlx_lm_lacks_is_warned_of(qtool, tmp_path):
    model = tiny.family(tmp_path / "m", "mistral")
    [warning] = qtool("export", model, "--format", "mlx", "--dry-run", "--json").json["warnings"]
    assert "no sliding window" in warning and "after 9 tokens" in warning


def test_other_families_are_refused_by_name(qtool, tmp_path):
    model = architectures.write(tmp_path / "m", "gpt_neox")
    qtool("export", model, "--quant", "int4", "--for", "mlx").refused(2, "gpt_neox")
    tiny.configure(model, quantization={"bits": 4, "group_size": 64})
    qtool("inspect", model).refused(2, "gpt_neox model in MLX's layout")
