"""The wheel in an empty environment, alone and with each extra.

The other tests run beside the dev extra, which hides a missing dependency and holds others back. With
QTOOL_TEST_NEWEST set, as in CI, these take the newest versions that qtool allows in place of the pinned ones.
"""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.helpers import tiny
from tests.helpers.hub_server import HubServer
from tests.helpers.installing import Environment, build_wheel, copy_sources
from tests.helpers.manual import PAGES, commands
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.slow

EXTRAS = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
README_SPEC = '<"linear:int4-gptq":<"groupsize":32>>'
EXPORTED = "SmolLM2-135M-Instruct-int4-gptq-g32.so"

MAIN_JOB = """
qtool export "$MODEL" --quant '<"linear:int4-gptq":<"groupsize":32>>' --calibration "$TEXT" -o main.so
qtool generate main.so --chat --prompt Hello --max-new-tokens 4 --json >main.json
"""
# Each job ends in a command that prints JSON, and this field shows that the extra did the work.
EXTRA_JOBS = {
    "executorch": (
        'qtool export "$MODEL" --quant int8 -o out.pte >&2\n'
        "qtool generate out.pte --prompt Hello --max-new-tokens 4 --json",
        "samples",
    ),
    "gguf": (
        'qtool export "$MODEL" --quant int4 -o out.gguf >&2\n'
        "qtool generate out.gguf --prompt Hello --max-new-tokens 4 --json",
        "samples",
    ),
    "lm-eval": ("qtool eval main.so --tasks guess --include-path tasks --json", "tasks"),
    "parquet": ("qtool eval main.so --text rows.parquet --json", "perplexity"),
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A folder that is deleted at once, since pytest would keep its gigabytes for three runs."""
    folder = tmp_path_factory.mktemp("install")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def wheel(scratch):
    return build_wheel(copy_sources(scratch / "sources"), scratch)


@pytest.fixture(scope="module")
def base(scratch, wheel):
    environment = Environment.create(scratch / "base")
    environment.install(wheel)
    assert not (environment.packages / "transformers").exists()
    return environment


def run_readme(scratch, base, name, spec=README_SPEC):
    """Run the README's commands with this spec, and return the folder in which they ran."""
    folder = scratch / name
    folder.mkdir()
    script = "\n".join(commands(PAGES["README.md"])) + " >answer"
    assert README_SPEC in script
    base.shell(script.replace(README_SPEC, spec), folder, QTOOL_CACHE=scratch / "cache")
    return folder


def recorded_kl(base, folder):
    manifest = json.loads(base.shell(f"qtool inspect {EXPORTED} --json", folder).stdout)["manifest"]
    return manifest["verification"]["kl"]


@pytest.fixture(scope="module")
def readme(scratch, base):
    return run_readme(scratch, base, "readme")


def test_the_readmes_commands_answer_paris_on_little_calibration(scratch, base):
    """The default calibration takes most of the commands' time, so only `make thorough` runs it."""
    spec = '<"linear:int4-gptq":<"groupsize":32,"calibration_limit":8>>'
    folder = run_readme(scratch, base, "brief", spec)
    assert "Paris" in (folder / "answer").read_text()
    assert 0.01 < recorded_kl(base, folder) < 0.16  # Plain rounding gives over 0.24.


@pytest.mark.thorough
def test_the_readmes_commands_answer_paris_as_they_are_typed(base, readme):
    assert "Paris" in (readme / "answer").read_text()
    assert 0.01 < recorded_kl(base, readme) < 0.12


@pytest.mark.thorough
def test_their_gptq_is_closer_than_rounding_on_unlike_text(scratch, base, readme):
    if not os.environ.get("QTOOL_TEST_DATA"):
        pytest.skip("QTOOL_TEST_DATA is not set")
    text = Path(os.environ["QTOOL_TEST_DATA"]) / "wiki.test.raw"

    def kl(model):
        script = (
            f'qtool eval {model} --reference smollm2-135m --text "$TEXT" --limit 4 --seq-length 256 --json'
        )
        return json.loads(base.shell(script, readme, TEXT=text, QTOOL_CACHE=scratch / "cache").stdout)["kl"]

    assert kl(EXPORTED) < 0.4 * kl("smollm2-135m --quant int4")


def write_data(folder):
    """Write a Parquet file, and a task for lm-eval that needs no download."""
    words = tiny.prose().split()
    rows = [{"text": " ".join(words[at : at + 9]), "answer": f" {words[at + 9]}"} for at in (0, 20, 40)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "guess",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "text",
        "doc_to_target": "answer",
    }
    (folder / "tasks").mkdir()
    (folder / "tasks/guess.yaml").write_text(json.dumps(task))


@pytest.mark.parametrize("extra", sorted(EXTRAS - {"dev", "datasets"}))
def test_each_extra_alone_runs_the_main_job_and_its_own(scratch, wheel, base, model, text, tmp_path, extra):
    write_data(tmp_path)
    job, field = EXTRA_JOBS[extra]
    variables = {
        "MODEL": model,
        "TEXT": text,
        "HF_HUB_OFFLINE": 1,
        "HF_HOME": tmp_path / "hf",
        "QTOOL_CACHE": scratch / "cache",
    }
    with base.restored_afterwards():
        base.install(f"{wheel}[{extra}]")
        assert "Verified in a fresh process" in base.shell(MAIN_JOB, tmp_path, **variables).stderr
        assert json.loads((tmp_path / "main.json").read_text())["kernels"] == ["cpu, in the .so"]
        assert json.loads(base.shell(job, tmp_path, **variables).stdout)[field]


def test_the_datasets_extra_alone_calibrates_on_a_hub_data_set(wheel, base, model, text, tmp_path):
    """This leaves out the main job. The lm-eval extra installs these packages too, and runs it."""
    spec = {"linear:int4-gptq": {"groupsize": 32, "calibration_tasks": ["acme/prose"]}}
    job = 'qtool quantize "$MODEL" --quant "$SPEC" -o out --dry-run --json'
    with HubServer() as server, base.restored_afterwards():
        server.publish("datasets/acme/prose", {"train.txt": text.read_bytes()})
        base.install(f"{wheel}[datasets]")
        hub = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path / "hf"}
        done = base.shell(job, tmp_path, MODEL=model, SPEC=json.dumps(spec), **hub)
    assert json.loads(done.stdout)["calibration"]["source"] == ["acme/prose"]
