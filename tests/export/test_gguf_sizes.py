"""The sizes that llama.cpp's names stand for, judged by the files that llama-quantize writes."""

import struct
from pathlib import Path

import gguf
import pytest

from qtool.export.gguf.llama_cpp_sizes import NAMES, file_bytes, linear_bytes
from qtool.models.native import NativeModel
from tests.helpers import gguf_files, tiny
from tests.helpers.llama_cpp import convert, needs_converter, needs_llama_cpp, quantize

pytestmark = pytest.mark.usefixtures("qtool")  # It gives each test a working folder.

SLACK = 2500  # A file has about this much of settings, beyond what is counted.
FULL, DELTA = "full_attention", "linear_attention"
CASES = {
    "deep": ("mistral", {"num_hidden_layers": 16}),
    "tied, with rows that are not whole blocks": ("qwen2", {"num_hidden_layers": 8, "intermediate_size": 96}),
    "narrow": ("qwen3", {"hidden_size": 96, "intermediate_size": 64, "num_key_value_heads": 4}),
    "stacked": ("phi3", {"num_hidden_layers": 8}),
    "eight experts": ("mixtral", {"num_local_experts": 8}),
    "granite": ("granitemoe", {"num_hidden_layers": 8, "num_local_experts": 4}),
    "recurrent": ("qwen3_5_moe_text", {"num_hidden_layers": 4, "layer_types": [DELTA, FULL] * 2}),
    "convolutions": ("lfm2", {"block_ff_dim": 384}),
    "two embeddings": ("gemma4_text", {}),
}


def write(folder, case):
    family, changes = CASES[case]
    return gguf_files.write_wide(folder, family, **changes)


def blank(folder, case):
    """Zeros take the same room as other weights, and are far quicker to quantize."""
    model = gguf_files.for_converter(write(folder, case))
    return tiny.edit(model, lambda tensors: [tensor.zero_() for tensor in tensors.values()])


def write_importance(source, path):
    """Write an even importance matrix, in llama.cpp's older format."""
    matrices = [tensor for tensor in gguf.GGUFReader(source).tensors if len(tensor.shape) > 1]
    data = struct.pack("<i", len(matrices))
    for tensor in matrices:
        count = int(tensor.n_elements // tensor.shape[1])
        name = tensor.name.encode()
        data += struct.pack(f"<i{len(name)}sii{count}f", len(name), name, 1, count, *[1.0] * count)
    Path(path).write_bytes(data)


def real_size(source, name):
    """An importance matrix changes the types of only a few names, and one name needs it."""
    runs = [] if name == "q2_k_s" else [[]]
    if name in ("q2_k_s", "q4_0", "q5_0", "iq4_nl", "iq4_xs"):
        runs.append(["--imatrix", "importance.dat"])
    return min(quantize(source, "q.gguf", name, *flags).stat().st_size for flags in runs)


def check(folder, source, names):
    model = NativeModel(folder)
    write_importance(source, "importance.dat")
    for name in names:
        assert 0 <= real_size(source, name) - file_bytes(model, name, tied=model.config.tied) < SLACK, name


@needs_llama_cpp
@pytest.mark.slow
def test_the_usual_names(tmp_path):
    folder = write(tmp_path / "m", "tied, with rows that are not whole blocks")
    check(folder, gguf_files.export_as_foreign(folder, "m.gguf"), ["q2_k", "q4_k_m", "q4_0"])


@needs_llama_cpp
@needs_converter
@pytest.mark.thorough
def test_every_name_on_the_converters_files(tmp_path):
    folders = [blank(tmp_path / str(index), case) for index, case in enumerate(CASES)]
    no_drafts = {"recurrent": ["--no-mtp"]}
    convert(
        (folder, folder.with_suffix(".gguf"), "--outtype", "f16", *no_drafts.get(case, []))
        for folder, case in zip(folders, CASES, strict=True)
    )
    for folder in folders:
        check(folder, folder.with_suffix(".gguf"), NAMES)


def test_the_rule_gives_the_same_from_an_outline(tmp_path):
    model = NativeModel(write(tmp_path / "m", "tied, with rows that are not whole blocks"))
    rest = {
        file_bytes(model, name, tied=True) - linear_bytes(model.outline, name, tied=True) for name in NAMES
    }
    assert len(rest) == 1
