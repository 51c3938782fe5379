"""The manual's commands and programs run, page by page, with a tiny model under each name that they use."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qtool import api, hub
from qtool.kernels.cpu import build
from qtool.spec import load_spec
from qtool.system import input_limits
from qtool.system.output import human_size
from tests.helpers import layouts, tiny
from tests.helpers.manual import PAGES, ROOT, commands

HERE = {  # what two cores and no network need
    " --device cuda": " --device cpu",
    "--quant cuda": "--quant cuda --device cpu",
    "--devices 8": "--devices 2",
    "--tasks hellaswag,arc_easy": "--text FILE",
}


def lora(folder):
    folder.mkdir()
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    save_file(
        {name.format("A"): torch.ones(2, 128) / 99, name.format("B"): torch.ones(256, 2)},
        folder / "adapter_model.safetensors",
    )
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')


@pytest.fixture
def furnished(qtool, stand_in, tmp_path, text, monkeypatch):
    """The current folder has each file that a page names and does not make, and the Hub has each model."""
    model = tiny.write(
        tmp_path / "m", hidden_size=128, intermediate_size=256, head_dim=64, max_position_embeddings=1024
    )
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    for alias in ("smollm2-135m", "llama3", "llama3-70b"):
        stand_in.publish(hub.ALIASES[alias], files)
    card = {
        "configs": [{"config_name": "wikitext-2-raw-v1", "data_files": [{"split": "train", "path": "a.txt"}]}]
    }
    stand_in.publish("datasets/Salesforce/wikitext", {"a.txt": text.read_bytes()}, card=card)
    monkeypatch.setattr("qtool.quantize.calibration.selection.default_limit", lambda *_: 4)
    for name in ("FILE", "code.txt", "wiki.test.raw", "held-out.txt"):
        shutil.copy(text, name)
    Path("chats.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": tiny.prose()[:999]}]})
    )
    for name in ("MODEL", "ORIGINAL"):
        Path(name).symlink_to(model)
    api.quantize(model, "int8", "QUANTIZED", verify=False)
    layouts.torchchat(model, Path("DIR"))
    layouts.torchtune(model, Path("epoch_0"))
    lora(Path("my-lora"))
    api.export(model, "int4", "someones-gptq-folder", format="gptq")


@pytest.fixture(autouse=True)
def kernels():
    build.built()  # before the cache is emptied


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.thorough] if name == "large-models.md" else [])
        for name, text in PAGES.items()
        if commands(text) and name != "README.md"
    ],
)
def test_a_pages_commands(qtool, furnished, page):
    """The README's run on the real model, in test_fresh_install.py."""
    for line in commands(PAGES[page]):
        for written, here in HERE.items():
            line = line.replace(written, here)
        if line.startswith("qtool"):
            words = shlex.split(line, comments=True)[1:]
            result = qtool(*words, *["--max-new-tokens", 4] * (words[0] == "generate"))
            assert result.code == 0, (line, result.err)
        else:
            subprocess.run(line, shell=True, check=True)
    if page == "formats.md":
        run_programs(page)


def run_programs(page):
    variables = {}
    for program in re.findall(r"(?s)```python\n(.*?)```", PAGES[page]):
        exec(program, variables)
    return variables


def test_the_python_page(furnished):
    assert run_programs("python.md")["answer"].samples and Path("report.html").exists()


def test_the_spec_pages_example_and_spellings():
    assert load_spec(re.search(r"(?s)```json\n(.*?)```", PAGES["spec.md"])[1]).overrides
    spellings = re.findall(r"(?m)^ {4}([{<].*)", PAGES["spec.md"])
    assert len(spellings) > 3 and all(load_spec(each) == load_spec("int4") for each in spellings)


def test_the_stated_bounds_are_the_real_ones():
    for name, value in vars(input_limits).items():
        if name.isupper():
            said = human_size(value).replace(".0", "") if name.endswith("BYTES") else f"{value:,}"
            assert re.search(rf"\b{said}\b", PAGES["safety.md"]), name


@pytest.mark.parametrize("page", PAGES)
def test_links_and_flags_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (ROOT / "docs" / target).exists() or (ROOT / target).exists(), target
        titles = re.findall(r"(?m)^#+ (.*)", PAGES.get(Path(target).name or page, ""))
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ], anchor
    known = set(re.findall(r"--[\w-]+", (ROOT / "tests/stored/surface.json").read_text())) | {"--help"}
    for snippet in re.findall(r"`(qtool [^`]*)`", PAGES[page]):
        assert set(re.findall(r"--[\w-]+", snippet)) <= known, snippet
