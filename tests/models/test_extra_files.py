"""Which of the files beside a model's weights an output folder carries."""

from pathlib import Path

import pytest

from tests.helpers.quantizing import GPTQ

CARRIED = [
    "LICENSE",
    "audio_tokenizer/config.json",
    "data_utils.py",
    "modeling_acme.py",
    "mtp.safetensors",
    "preprocessor_config.json",
]
LEFT = {
    ".env": ".env",
    ".git/config": ".git/",
    "alpaca_data.json": "alpaca_data.json",
    "config.yaml": "config.yaml",
    "github-token": "github-token",
    "hf_token.txt": "hf_token.txt",
    "model-q4.gguf": "model-q4.gguf",
    "onnx/model.onnx": "onnx/",
    "optimizer.pt": "optimizer.pt",
    "train.jsonl": "train.jsonl",
    "train.py": "train.py",
    "trainer_state.json": "trainer_state.json",
}


def add_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"This is {name}.")


@pytest.mark.parametrize("command", [["quantize"], ["export", "--format", "gptq"]])
def test_a_models_own_files_are_copied_and_the_others_are_named(qtool, model, command):
    add_files(model, [*CARRIED, *LEFT])
    result = qtool(*command, model, "--quant", {"linear:int4": {"groupsize": 32}}, "-o", "out", "--no-verify")
    assert result.code == 0, result.err
    for name in CARRIED:
        assert Path("out", name).read_text() == f"This is {name}."
    assert not any(Path("out", name).exists() for name in LEFT)
    assert f"These files are not copied: {', '.join(LEFT.values())}." in result.err


def test_a_link_is_followed_only_to_a_file_that_would_be_copied(qtool, model, tmp_path):
    add_files(tmp_path, ["diary.txt"])
    add_files(model, [".env", "notes.txt"])
    (model / "outside.txt").symlink_to(tmp_path / "diary.txt")
    (model / "hidden.txt").symlink_to(".env")
    (model / "inside.txt").symlink_to("notes.txt")
    (model / "processor").symlink_to(tmp_path)
    result = qtool("export", model, "--format", "hf", "-o", "out", "--no-verify")
    assert sorted(file.name for file in Path("out").rglob("*.txt")) == ["inside.txt", "notes.txt"]
    assert not Path("out/inside.txt").is_symlink()
    assert "not copied: .env, hidden.txt, outside.txt, processor/." in result.err


def test_calibration_text_in_the_models_folder_is_not_copied(qtool, model, text):
    private = text.rename(model / "letters.txt")
    result = qtool("quantize", model, "--quant", GPTQ, "--calibration", private, "-o", "out", "--no-verify")
    assert result.code == 0 and not Path("out/letters.txt").exists()
