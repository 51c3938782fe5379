import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would crawl on a busy machine
if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if not os.environ.get("QTOOL_TEST_GPU"):  # Triton reads its variable as it is imported
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch

from qtool.kernels import reference
from qtool.kernels.cpu import build, cpu_kernel, native


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = (
        "test_fresh_install",
        "test_export",
        "test_pte",
        "test_manual",
        "test_gpu_compiled",
        "test_sweep",
        "test_families",
        "test_triton",
        "test_ranks",
        "test_real_model",
        "test_other_tools",
    )
    items.sort(key=lambda item: longest.index(item.path.stem) if item.path.stem in longest else len(longest))


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, code, *words):
        assert self.code == code, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def qtool(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder, with the Hub switched off."""
    from qtool.cli import main

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("QTOOL_MODEL", raising=False)

    def run(*arguments):
        capsys.readouterr()
        code = main([json.dumps(each) if isinstance(each, dict) else str(each) for each in arguments])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def shell(tmp_path):
    """Runs a line of bash in an empty folder, with the installed command on its path."""
    (folder := tmp_path / "shell").mkdir()

    def run(line, **variables):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = {
            **os.environ,
            "PATH": path,
            "HF_HUB_OFFLINE": "1",
            **{k: str(v) for k, v in variables.items()},
        }
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        done = subprocess.run(["bash", "-c", line], cwd=folder, env=environment, timeout=600, **pipes)
        return Result(done.returncode, done.stdout, done.stderr)

    run.folder = folder
    return run


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """An empty Hub, with empty caches, no token and an empty current folder."""
    from datasets import config as datasets_config
    from huggingface_hub import constants, file_download

    from tests.helpers.hub_server import HubServer

    native.load_or_reason()  # The kernels would otherwise be compiled again, in the empty cache.
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "QTOOL_", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    # huggingface_hub would wait a second before it takes up a dropped connection.
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    with HubServer() as server:
        monkeypatch.setenv("QTOOL_CACHE", str(tmp_path / "qtool"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        # Both libraries read the environment once, on import.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 10_000,  # At the usual 10 MiB, a tiny file would be one chunk.
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HUB_DATASETS_URL": server.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "S3_DATASETS_BUCKET_PREFIX": server.url + "/counter",
            "HF_DATASETS_CACHE": tmp_path / "hf" / "datasets",
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(datasets_config, name, value)
        yield server


@pytest.fixture
def model(tmp_path):
    from tests.helpers import tiny

    return tiny.write(tmp_path / "tiny")


@pytest.fixture
def text(tmp_path):
    from tests.helpers import tiny

    (tmp_path / "text.txt").write_text(tiny.prose()[:6000], encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def oracle(tmp_path):
    """Opens a tokenizer's files in transformers."""
    from transformers import PreTrainedTokenizerFast

    from tests.helpers.tiny_tokenizers import write

    return lambda files: PreTrainedTokenizerFast.from_pretrained(write(tmp_path / "oracle", files))


@pytest.fixture(scope="session")
def spm():
    from tests.helpers.tiny_tokenizers import sentencepiece_model

    return sentencepiece_model()


@pytest.fixture(scope="module", params=["bytes", "metaspace", "prepend", "sentencepiece"])
def tokenizer(request, spm):
    """Each kind of tokenizer in turn."""
    from qtool.tokenizers import load
    from tests.helpers.tiny_tokenizers import CHATML, SPECIAL, dump, make

    if request.param != "sentencepiece":
        return load(make(request.param))
    config = {"chat_template": CHATML, "additional_special_tokens": SPECIAL[3:], "legacy": False}
    return load({"tokenizer.model": spm, "tokenizer_config.json": dump(config)})


@pytest.fixture
def seed():
    torch.manual_seed(0)


def _use_path(name, monkeypatch):
    if name not in native.runnable_paths():
        pytest.skip(f"this CPU cannot run {name}")
    monkeypatch.setenv("QTOOL_CPU_PATH", name)
    return cpu_kernel


@pytest.fixture(params=build.PATHS)
def path(request, monkeypatch):
    """Each of the CPU kernels' paths in turn."""
    _use_path(request.param, monkeypatch)


@pytest.fixture(params=[*build.PATHS, "reference"])
def kernel(request, monkeypatch):
    """The CPU kernels on each path, and then the reference."""
    return reference if request.param == "reference" else _use_path(request.param, monkeypatch)
