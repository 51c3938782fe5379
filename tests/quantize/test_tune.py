"""The stage that "tune" adds, judged by transformers where that can load the result."""

import json
from pathlib import Path

import pytest
import torch

from qtool.hub import resolve
from qtool.models.opening import open_pretrained
from qtool.quantize.calibration import selection
from qtool.quantize.job import JobOptions, plan_job
from qtool.quantize.loop import BlockLoop
from qtool.quantize.run import run_job
from qtool.quantize.tune import distillation, stage
from qtool.quantize.tune.text import TuningText
from qtool.spec import parse_spec
from tests.helpers import architectures, fake_device, tiny
from tests.helpers.quantizing import contents, quantize

pytestmark = pytest.mark.slow

TEXT = {"calibration_limit": 8, "calibration_seq_length": 96}
UNTUNED = {"linear:int3-gptq": {"groupsize": 32, **TEXT}}
TUNED = {"linear:int3-gptq": {"groupsize": 32, "tune": True, **TEXT}}
THOROUGH = pytest.mark.thorough


@pytest.fixture(autouse=True)
def repeated_corpus(tmp_path, monkeypatch):
    """What a random model learns from a few tokens helps on no others, so all the text repeats."""
    (corpus := tmp_path / "corpus").mkdir()
    rows = [json.dumps({"text": tiny.prose()[start : start + 200]}) for start in (0, 200)]
    (corpus / "text.jsonl").write_text("\n".join(rows * 20))
    monkeypatch.setattr(selection, "CORPUS", corpus)


@pytest.fixture
def model(tmp_path):
    return tiny.family(tmp_path / "m", "llama", num_hidden_layers=1)


def job_of(model, spec, **options):
    location = resolve(str(model))
    return plan_job(open_pretrained(model), location, parse_spec(spec), options=JobOptions(**options))


def weights_in(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".safetensors")}


def check_record_against_transformers(qtool, source, spec, *more):
    """The recorded KL must be that of the files, whose codes transformers does not have to unpack."""
    record = quantize(qtool, source, spec, "--no-verify", *more)["tuning"]
    assert qtool("export", "out", "--format", "hf", "-o", "floats", "--no-verify").code == 0
    held_back = TuningText.of(job_of(source, spec).calibration).held_back
    with torch.no_grad():
        original, tuned = (
            torch.cat([whole(torch.tensor([ids])).logits[0] for ids in held_back])
            for whole in map(tiny.transformers_model, (source, "floats"))
        )
    assert record["kept"] and record["kl_after"] < 0.98 * record["kl_before"]
    assert tiny.kl(original, tuned) == pytest.approx(record["kl_after"], rel=0.003)
    assert record["held_back_tokens"] == len(original)


@pytest.mark.parametrize(
    "family",
    ["phi3", *(pytest.param(name, marks=THOROUGH) for name in ("gemma2", "qwen3"))],
)
def test_a_native_family_gets_closer_by_the_recorded_figure(qtool, tmp_path, family):
    spec = TUNED | {"embedding": {"bitwidth": 4, "groupsize": 32}}
    check_record_against_transformers(qtool, tiny.family(tmp_path / "m", family), spec)


@pytest.mark.parametrize(
    "family",
    [
        "granitemoe",
        *(
            pytest.param(name, marks=THOROUGH)
            for name in ("gpt_neox", "gpt_oss", "qwen3_5_moe_text", "gemma4_text")
        ),
    ],
)
def test_a_family_on_transformers_modules_does_too(qtool, tmp_path, family):
    source = architectures.write(tmp_path / "m", family)
    check_record_against_transformers(qtool, source, TUNED, "--for", "transformers")
    assert quantize(qtool, source, UNTUNED, "--no-verify", "--for", "transformers", output="untuned")
    tuned, untuned = (open_pretrained(Path(folder)) for folder in ("out", "untuned"))
    for module in tuned.schemes:  # Those include the experts.
        assert torch.equal(tuned.matrix(module).codes, untuned.matrix(module).codes)
        assert not torch.equal(tuned.matrix(module).scales, untuned.matrix(module).scales), module


def test_a_result_that_is_no_closer_gives_way_to_the_untuned_model(qtool, model, monkeypatch):
    monkeypatch.setattr(distillation, "_GROUP_RATE", 5.0)
    result = qtool("quantize", model, "--quant", TUNED, "-o", "out", "--json", "--no-verify").json
    record = result["manifest"]["tuning"]
    assert not record["kept"] and record["kl_after"] > record["kl_before"]
    assert any("left untuned" in warning for warning in result["warnings"])
    assert "tuning" not in quantize(qtool, model, UNTUNED, "--no-verify", output="untuned")
    assert weights_in("out") == weights_in("untuned")


@pytest.mark.parametrize("stops_in", ["step", pytest.param("replacing", marks=THOROUGH)])
def test_an_interrupted_run_keeps_its_blocks_and_steps_and_gives_the_same_bytes(
    qtool, model, monkeypatch, stops_in
):
    command = ("quantize", model, "--quant", TUNED, "--no-verify", "-o")
    steps = quantize(qtool, model, TUNED, "--no-verify", output="clean")["tuning"]["steps"]
    step = distillation.Distillation.step
    taken = []

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def step_until_third(self, sequences):
        return interrupt() if self.done == 3 else step(self, sequences)

    with monkeypatch.context() as patch:
        patch.setattr(stage, "_SECONDS_BETWEEN_SAVES", 0)
        if stops_in == "step":
            patch.setattr(distillation.Distillation, "step", step_until_third)
        else:  # The new shards are in place by then, and must not have changed those of the journal.
            patch.setattr(stage, "update_folder", interrupt)
        assert qtool(*command, "out").code == 130
    assert not Path("out").exists()

    monkeypatch.setattr(BlockLoop, "_block", None)
    monkeypatch.setattr(
        distillation.Distillation, "step", lambda self, each: taken.append(self.done) or step(self, each)
    )
    assert qtool(*command, "out").code == 0
    assert taken == (list(range(3, steps)) if stops_in == "step" else [])
    assert contents("out") == contents("clean")


def test_one_sequence_is_refused_before_any_work(qtool, model):
    Path("one.txt").write_text(tiny.prose()[:150])
    result = qtool("quantize", model, "--quant", TUNED, "--calibration", "one.txt", "-o", "out", "--dry-run")
    assert result.code == 2 and "Tuning needs two calibration sequences" in result.err


def test_a_dry_run_counts_the_memory_of_tuning_and_a_cap_below_that_is_refused(qtool, model, monkeypatch):
    monkeypatch.setattr("qtool.quantize.tune.estimate._LIBRARY_BYTES", 3 << 30)
    command = ("quantize", model, "-o", "out", "--dry-run", "--max-memory", "3GiB", "--quant")
    assert qtool(*command, UNTUNED).code == 0
    refused = qtool(*command, TUNED)
    assert refused.code == 3 and "The least that would do is" in refused.err


def test_progress_counts_each_step(model, tmp_path):
    (folder := tmp_path / "out").mkdir()
    seen = []
    run_job(job_of(model, TUNED), folder, progress=lambda *report: seen.append(report))
    steps = json.loads((folder / "qtool.json").read_text())["tuning"]["steps"]
    assert [done for task, done, _ in seen if task == "Tuning"] == list(range(steps + 1))


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param({"linear:q2_k": {"tune": True, **TEXT}}, marks=THOROUGH),
        pytest.param({"linear:nvfp4": {"tune": True, **TEXT}}, marks=THOROUGH),
        pytest.param({"linear:mxfp4": {"tune": True, **TEXT}}, marks=THOROUGH),
        pytest.param({"linear:affine2": {"tune": True, **TEXT}}, marks=THOROUGH),
        pytest.param({"linear:int2-awq": {"tune": True, **TEXT}, "kv_cache": {}}, marks=THOROUGH),
        pytest.param({"linear:auto": {"bits": 3, "tune": True, **TEXT}}, marks=THOROUGH),
    ],
    ids=lambda spec: next(iter(spec)),
)
def test_the_recorded_figure_is_that_of_qtools_own_decoder(qtool, tmp_path, spec):
    """That rounds the activations too, where the scheme does."""
    source = tiny.write(
        tmp_path / "m", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1
    )
    record = quantize(qtool, source, spec, "--no-verify")["tuning"]
    held_back = TuningText.of(job_of(source, spec).calibration).held_back
    original, tuned = (
        torch.cat([tiny.logits(folder, ids) for ids in held_back]) for folder in (source, Path("out"))
    )
    recorded = record["kl_after" if record["kept"] else "kl_before"]
    assert tiny.kl(original, tuned) == pytest.approx(recorded, rel=0.05 if "kv_cache" in spec else 0.01)
    assert record["kept"] or next(iter(spec)).endswith("fp4")


@THOROUGH
def test_scales_that_a_format_stores_once_stay_equal(qtool, model):
    spec = {"linear:fp8": {"activations": "static", "tune": True, **TEXT}}
    result = qtool("export", model, "--quant", spec, "--format", "modelopt", "-o", "out", "--json").json
    assert result["manifest"]["tuning"]["steps"]
    scales = open_pretrained(Path("out")).matrix("model.layers.0.mlp.down_proj").scales
    assert len(scales.unique()) == 1


@THOROUGH
def test_a_name_of_llama_cpps_is_tuned_into_a_gguf_with_experts(qtool, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_local_experts": 3}
    source = architectures.write(tmp_path / "m", "granitemoe", num_hidden_layers=1, **sizes)
    spec = {"linear:auto": {"size": "q2_k", "tune": True, **TEXT}}
    result = qtool("export", source, "--quant", spec, "-o", "out.gguf", "--json", "--max-kl", "none").json
    assert result["manifest"]["tuning"]["kept"]


@THOROUGH
def test_several_ranks_calibrate_and_one_tunes(qtool, model):
    record = quantize(qtool, model, TUNED, "--no-verify", "--devices", 2)["tuning"]
    assert record["kept"]


@THOROUGH
@pytest.mark.gpu_offline
def test_tuning_runs_on_the_jobs_device(tmp_path):
    source = tiny.write(tmp_path / "m", "qwen2", num_hidden_layers=1, hidden_size=64, intermediate_size=96)
    spec = {"linear:int3-gptq": TUNED["linear:int3-gptq"] | {"calibration_limit": 4}, "embedding": {}}
    (folder := tmp_path / "out").mkdir()
    with fake_device.present():
        run_job(job_of(source, spec, device=torch.device(fake_device.DEVICE)), folder)
    assert json.loads((folder / "qtool.json").read_text())["tuning"]["kept"]
