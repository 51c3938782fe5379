"""qtool's MLX folders in mlx-lm's build for the CPU, and mlx-lm's own folders in qtool."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from qtool import api
from qtool.models.native import NativeModel
from tests.helpers import architectures, families, tiny
from tests.helpers.distances import distance
from tests.helpers.paths import OTHERS
from tests.helpers.quantized_sources import config_of, tensors_in

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IDS = tiny.IDS[:24]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
RTN = {"method": "rtn"}
WEIGHTS_ONLY = RTN | {"activations": "float"}
NOISE = 1e-4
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
PERIODIC = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
VIEWED = dict.fromkeys([*families.NAMES, *families.OTHER_WRAPPERS], {}) | {
    "qwen3_moe_mixed": NO_WINDOW,
    "mixtral": NO_WINDOW | {"hidden_size": 128},
    "gpt_oss": {"rope_scaling": families.TEXT_MODELS["gpt_oss"]["rope_scaling"] | {"truncate": True}},
}
del VIEWED["lfm2_biased"]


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
    return families.write(folder / family, family, dtype, **VIEWED[family])


def exported(source, spec=None, suffix="ours"):
    return api.export(
        source, spec, source.with_name(f"{source.name}-{suffix}"), consumer="mlx", verify=False
    ).path


def logits(folder):
    return torch.cat(list(api.load(folder, dtype="float32", max_seq_length=32).runner.every_logit(IDS)))


def distances(folders, theirs):
    return {
        folder.name: distance(tiny.logits(folder, IDS), each)
        for folder, each in zip(folders, theirs, strict=True)
    }


def test_mlx_lm_gives_our_logits_and_we_give_its(tmp_path):
    llama = write(tmp_path, "llama")
    hybrid = write(tmp_path, "qwen3_5_moe")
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
def test_the_families_that_mlx_lm_converts_are_read(tmp_path):
    """mlx-lm reads its source's config as it is, so each source is first written out in full by qtool."""
    sources = [exported(write(tmp_path, family)) for family in (*NATIVE, *VIEWED)]
    others = ("cohere", "exaone4", "gemma", "olmo2", "olmoe", "qwen2_moe", "qwen3_next", "starcoder2")
    jobs = [
        {"source": source, "folder": tmp_path / f"{source.name}-theirs", "quantize": True, "q_group_size": 32}
        for source in sources
    ]
    for job, theirs in zip(jobs, in_mlx(jobs), strict=True):
        model = api.export(job["folder"], output=f"{job['folder']}-hf", format="hf").path
        assert distance(families.logits(model, IDS), theirs) < NOISE, job


def test_a_spec_that_leaves_it_open_gets_the_affine_grid_exactly(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", dtype=torch.bfloat16, **SIZES)
    (model / "LICENSE").write_text("Terms")
    spec = {"linear:int4-gptq": {"calibration_limit": 4, "calibration_seq_length": 64}}
    planned = qtool("export", model, "--quant", spec, "--for", "mlx", "--dry-run", "--json").json
    result = qtool("export", model, "--quant", spec, "--for", "mlx", "-o", "out", "--json").json
    assert result["verification"]["distance_weights"] == 0 and not result["warnings"]
    assert config_of("out")["quantization"] == {"group_size": 64, "bits": 4, "mode": "affine"}
    assert {layer["scheme"] for layer in config_of_manifest()["layers"].values()} == {"affine4-g64"}
    assert tensors_in("out")["model.layers.0.mlp.up_proj.biases"].dtype == torch.bfloat16
    assert Path("out/LICENSE").read_text() == "Terms"
    assert qtool("inspect", "out", "--json").json["format"] == "mlx"
    print(planned, result)


def config_of_manifest():
    return json.loads(Path("out/qtool.json").read_text())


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
