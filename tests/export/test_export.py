"""Artifacts, really compiled and really loaded."""

import gc
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool.cli import main
from qtool.errors import CheckError, InputError
from qtool.export.aoti import compilation
from qtool.export.verify import logits as verify
from qtool.export.verify import plain_torch
from qtool.formats import artifact
from qtool.kernels.cpu import cpu_kernel, native
from qtool.models.layers import BranchList
from qtool.models.native import NativeModel
from qtool.runtime.loading import open_model
from qtool.runtime.runners import aoti as compiled
from tests.helpers import tiny

pytestmark = pytest.mark.slow

SPEC = {
    "linear:int4-gptq": {"groupsize": 32, "calibration_limit": 8, "calibration_seq_length": 64},
    "embedding": {"bitwidth": 8, "groupsize": 32},
    "overrides": [
        {"match": "model.layers.0.self_attn.k_proj", "use": {"linear:int8": {}}},
        {
            "match": "model.layers.0.mlp.down_proj",
            "use": {"linear:int4": {"groupsize": 20, "symmetric": False}},
        },
        {"match": "model.layers.1.mlp.up_proj", "use": None},
    ],
}
FAMILIES = {
    "so": ("qwen2", torch.bfloat16, {"tie_word_embeddings": True}),
    "pt2": (
        "qwen3",
        torch.float32,
        {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1, "attention_bias": True},
    ),
}


def keys_beyond_fp16(tensors):
    """The queries shrink as much as the keys grow, so the model is the same."""
    for part in ("weight", "bias"):
        tensors[f"model.layers.1.self_attn.k_proj.{part}"] *= 2.0**16
        tensors[f"model.layers.1.self_attn.q_proj.{part}"] /= 2.0**16


@pytest.fixture(scope="module", params=list(FAMILIES))
def built(request, tmp_path_factory):
    """An artifact of length 32 whose source is gone, beside the quantized folder of the same spec."""
    folder = tmp_path_factory.mktemp("built") / "it's a (földer)"
    family, dtype, changes = FAMILIES[request.param]
    model = tiny.write(folder / "source", family, dtype, **changes)
    if dtype == torch.bfloat16:
        tiny.edit(model, keys_beyond_fp16)
    path = folder / f"my model.{request.param}"
    common = [str(model), "--quant", json.dumps(SPEC), "-o"]
    assert main(["quantize", *common, str(folder / "quantized")]) == 0
    assert main(["export", *common, str(path), "--max-seq-length", "32"]) == 0
    shutil.rmtree(model)
    assert {file.name for file in folder.iterdir()} == {path.name, "quantized"}
    return path


def load(path):
    return open_model(path).load(256)


ALONE = """
import importlib.util, sys
sys.path[:] = [*sys.argv[2:], *sys.path]
import torch
assert importlib.util.find_spec("qtool") is None
path = sys.argv[1]
if path.endswith(".so"):
    run = lambda *inputs: torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run(list(inputs))[0]
else:
    run = torch._inductor.aoti_load_package(path)
torch.save(run(torch.tensor([[5, 6, 7]]), torch.arange(3)), "logits.pt")
assert "eager.so" not in open("/proc/self/maps").read()
"""


def test_it_runs_in_a_process_that_has_only_torch(built, tmp_path):
    packages = Path(torch.__file__).parent.parent
    alone = tmp_path / "packages"
    alone.mkdir()
    for entry in packages.iterdir():
        if "qtool" not in entry.name:
            (alone / entry.name).symlink_to(entry)
    copy = shutil.copy(built, tmp_path)
    environment = {"HOME": str(tmp_path), "PATH": "" if built.suffix == ".so" else os.environ["PATH"]}
    subprocess.run(
        [sys.executable, "-IS", "-c", ALONE, copy, alone], cwd=tmp_path, env=environment, check=True
    )
    expected = tiny.runner(built.with_name("quantized"), own_kernels=True).advance_to_cpu([5, 6, 7], 0)
    assert_close(torch.load(tmp_path / "logits.pt"), expected[None])


def test_every_length_and_no_stale_cache(built):
    runner = load(built)
    other = load(built)
    expected = tiny.logits(built.with_name("quantized"), tiny.IDS[:32], own_kernels=True)
    for length in (32, 1, 31, 2):
        runner.advance_to_cpu(tiny.IDS[32:], 0)
        assert_close(runner.advance_to_cpu(tiny.IDS[:length], 0), expected[length - 1])
    other.advance_to_cpu(tiny.IDS[32:], 0)  # A second copy has a cache of its own.
    assert_close(runner.advance_to_cpu(tiny.IDS[2:20], 2), expected[19])
    assert_close(torch.cat(list(runner.every_logit(tiny.IDS[:32]))), expected)
    for length in (0, 33):
        with pytest.raises(InputError, match="1 to 32 tokens"):
            runner.advance_to_cpu(tiny.IDS[:length], 0)


def plain_loader(path):
    """torch's own loader, as a program without qtool has it."""
    if path.suffix == ".so":
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)


def test_it_gives_the_logits_after_each_row_of_tokens(built):
    model = plain_loader(built)
    expected = tiny.logits(built.with_name("quantized"), tiny.IDS[:32], own_kernels=True)
    ids = torch.tensor(tiny.IDS[:32])
    for rows in (32, 1, 4):
        [logits] = model.run([ids.view(rows, -1), torch.arange(32)])
        row_length = 32 // rows
        assert torch.equal(logits, expected[row_length - 1 :: row_length])
    [logits] = model.run([ids[None, 7:10].T, torch.arange(7, 10)])
    assert torch.equal(logits, expected[7:10])


@pytest.mark.parametrize(("logits_per_row", "shapes"), [(True, [(32, 1)]), (False, [(1, 1)] * 32)])
def test_it_is_scored_in_one_call_only_if_its_manifest_allows(built, monkeypatch, logits_per_row, shapes):
    """An artifact whose manifest lacks the field gives one row of logits, however its tokens are shaped."""
    found = artifact.read(built)
    assert found.facts.logits_per_row
    facts = found.facts.model_copy(update={"logits_per_row": logits_per_row})
    monkeypatch.setattr(type(found), "facts", facts)
    runner = compiled.CompiledRunner(found, 32)
    forward = runner.forward
    seen = []

    def record(tokens, input_pos):
        seen.append(tokens.shape)
        return forward(tokens, input_pos)

    monkeypatch.setattr(runner, "forward", record)
    logits = torch.cat(list(runner.every_logit(tiny.IDS[:32])))
    assert seen == shapes
    assert torch.equal(logits, tiny.logits(built.with_name("quantized"), tiny.IDS[:32], own_kernels=True))


@pytest.mark.parametrize("built", ["so"], indirect=True)
def test_verification_sees_a_fault_in_any_row(built, tmp_path):
    model = NativeModel(built.with_name("quantized"))
    decoder = tiny.runner(built.with_name("quantized"), own_kernels=True).decoder
    calls = plain_torch.probe_calls(model, 32)
    column_call = plain_torch.column_call(calls)
    column_logits = plain_torch.run_every_row(decoder, column_call)
    expected = verify.Expected(
        calls,
        same_kernels=plain_torch.run(decoder, calls),
        plain_torch=plain_torch.run_plain(model, calls),
        column=(column_call, column_logits[[1, 0, 2, 3, 4]]),
    )
    with pytest.raises(CheckError, match="from the model's"):
        verify.check(built, "so", expected, tmp_path)


@pytest.mark.thorough
def test_an_artifact_with_weights_on_plain_torch(qtool, model, monkeypatch):
    """Its branches cannot be fused, so each attention has a cache of its own."""

    def supports(scheme, *others):
        return "No int4 here." if scheme and scheme.bits == 4 else native.load_or_reason()

    monkeypatch.setattr(cpu_kernel, "supports", supports)
    spec = {
        "linear:int8": {},
        "embedding": {"bitwidth": 4, "groupsize": 32},
        "overrides": [{"match": "model.layers.1.mlp.up_proj", "use": {"linear:int4": {"groupsize": 32}}}],
    }
    assert qtool("quantize", model, "--quant", json.dumps(spec), "-o", "quantized").code == 0
    assert isinstance(tiny.runner(Path("quantized"), own_kernels=True).decoder.branches, BranchList)
    exported = qtool("export", "quantized", "-o", "unfused.so", "--max-seq-length", 32, "--json").json
    assert any("C interface needs libtorch" in warning for warning in exported["warnings"])
    assert exported["verification"]["distance_c_interface"] < 1e-5
    runner = load(Path("unfused.so"))
    expected = tiny.logits(Path("quantized"), tiny.IDS[:32], own_kernels=True)
    assert tiny.kl(expected, torch.cat(list(runner.every_logit(tiny.IDS[:32])))) < 1e-4
    runner.advance_to_cpu(tiny.IDS[:3], 0)
    with pytest.raises(RuntimeError):
        runner.forward(torch.tensor([[5]]), torch.tensor([4]))


def test_a_dropped_copy_leaves_no_cache_to_the_next(built):
    tokens = torch.tensor([[5, 6, 7]])
    for _ in range(5):
        model = plain_loader(built)
        with pytest.raises(RuntimeError):
            model.run([tokens, torch.arange(3, 6)])
        model.run([tokens, torch.arange(3)])
        del model
        gc.collect()


def test_a_dropped_copy_unmaps_its_cache_and_its_file(built):
    def run_a_copy():
        plain_loader(built).run([torch.tensor([[5]]), torch.arange(1)])

    def mapped_data():
        """The bytes of writable mappings, less the heap and each library's own few pages."""
        sizes = []
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, mode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            is_library = ".so" in line and end - start < 100_000
            if mode == "rw-p" and "[heap]" not in line and not is_library:
                sizes.append(end - start)
        return sum(sizes)

    run_a_copy()
    before = mapped_data()
    for _ in range(20):
        run_a_copy()
    cache = 2 * 2 * 2 * 32 * 16 * 2  # Layers, keys and values, heads, positions, width, and bytes.
    assert mapped_data() - before < 20 * cache


def test_it_names_none_of_the_builders_folders(built):
    data = built.read_bytes()
    folders = [
        Path.home(),
        sys.prefix,
        Path(compilation.__file__).parents[3],
        tempfile.gettempdir(),
        built.parent,
    ]
    for folder in {*map(Path, folders), Path(torch.__file__).parent} - {Path("/")}:
        assert os.fsencode(f"{folder}/") not in data


@pytest.mark.skipif(not shutil.which("strip"), reason="needs binutils")
@pytest.mark.parametrize("built", ["so"], indirect=True)
@pytest.mark.parametrize("option", ["--strip-all", "--strip-debug"])
def test_a_stripped_library_says_so_in_any_loader(qtool, built, option, tmp_path):
    stripped = tmp_path / "stripped.so"
    subprocess.run(["strip", option, built, "-o", stripped], check=True)
    qtool("generate", stripped, "--prompt", "a").refused(2, "strip removes")
    with pytest.raises(RuntimeError):
        plain_loader(stripped)


def test_a_noexec_disk_is_named(qtool, built, monkeypatch):
    assert native.load_or_reason() is None
    monkeypatch.setattr(os, "statvfs", lambda path: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    place = built if built.suffix == ".so" else "TMPDIR"
    qtool("generate", built, "--prompt", "a").refused(3, "noexec", place)


def test_an_export_is_verified_on_a_disk_where_code_can_run(qtool, model, built, tmp_path, monkeypatch):
    assert native.load_or_reason() is None
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    statvfs = os.statvfs
    noexec = [Path.cwd()]
    verified = []

    def mounted(path):
        fields = list(statvfs(path))
        if any(Path(path).absolute().is_relative_to(folder) for folder in noexec):
            fields[8] |= os.ST_NOEXEC
        return os.statvfs_result(fields)

    def compile_decoder(module, format, payload, work):
        return Path(shutil.copy(built, work))

    def check(path, *rest):
        verified.append(path)
        return {"distance_same_kernels": 0.0, "distance_plain_torch": 0.0}

    monkeypatch.setattr(os, "statvfs", mounted)
    monkeypatch.setattr(compilation, "compile_decoder", compile_decoder)
    monkeypatch.setattr(verify, "check", check)
    output = Path(f"new{built.suffix}")
    assert qtool("export", model, "-o", output).code == 0
    assert output.stat().st_size == built.stat().st_size
    assert verified[0].is_relative_to(tmp_path / "temporary") == (built.suffix == ".so")
    noexec.append(tmp_path / "temporary")
    qtool("export", model, "-o", output, "--force").refused(3, "noexec", "TMPDIR")


def test_every_cpu_path_is_inside(built, monkeypatch):
    expected = tiny.logits(built.with_name("quantized"), tiny.IDS[:32])
    for path in native.runnable_paths():
        monkeypatch.setenv("QTOOL_CPU_PATH", path)
        logits = torch.cat(list(load(built).every_logit(tiny.IDS[:32])))
        assert torch.equal(logits, tiny.logits(built.with_name("quantized"), tiny.IDS[:32], own_kernels=True))
        assert tiny.kl(expected, logits) < 0.02


def test_a_caller_without_qtool_cannot_write_out_of_bounds(built):
    runner = load(built)
    expected = runner.advance_to_cpu([5, 6, 7], 0)
    ones = torch.ones(1, 33, dtype=torch.int64)
    for tokens, positions in [
        (ones, torch.arange(33)),
        (ones[:, :0], torch.arange(0)),
        (ones[:, :2], torch.tensor([31, 32])),
        (ones[:, :1], torch.tensor([-1])),
        (ones[:, :2], torch.arange(3)),
        (ones[:, :1] * 512, torch.arange(1)),
        (ones[:, :2].int(), torch.arange(2)),
        (ones[0, :4].view(2, 2), torch.arange(2)),
    ]:
        with pytest.raises(RuntimeError):
            runner.forward(tokens, positions)
    assert_close(runner.advance_to_cpu([7], 2), expected)


def test_it_carries_its_manifest_and_tokenizer(qtool, built):
    manifest = qtool("inspect", built, "--json").json["manifest"]
    facts = manifest.pop("artifact")
    of_folder = json.loads((built.with_name("quantized") / "qtool.json").read_text())
    assert manifest == {key: value for key, value in of_folder.items() if key not in ("files", "checksums")}
    assert (facts["max_seq_length"], facts["stop_ids"]) == (32, [tiny.END, tiny.SECOND_END])
    assert open_model(built).tokenizer.stop_ids == {tiny.END, tiny.SECOND_END}
    options = ["--chat", "--prompt", "The man", "--max-new-tokens", 8, "--json"]
    samples = [
        qtool("generate", m, *options).json["samples"][0] for m in (built, built.with_name("quantized"))
    ]
    assert samples[0]["text"] == samples[1]["text"] != ""
    qtool("generate", built, "--prompt", " the" * 33).refused(2, "holds 32")
    short = qtool("generate", built, "--prompt", " the" * 3, "--max-seq-length", 4, "--json").json
    assert len(short["samples"][0]["tokens"]) == 2
    qtool("export", built).refused(2, "compiled already")


def test_it_evaluates_like_its_folder(qtool, built, text):
    options = ["--reference", built.with_name("quantized"), "--text", text, "--limit", 3, "--json"]
    scores = qtool("eval", built, *options).json
    assert (scores["tokens"], scores["top1_agreement"]) == (93, 1) and scores["kl"] < 1e-6


@pytest.mark.parametrize("change", [{"machine": "riscv64"}, {"torch": "2.0.1"}])
def test_another_platform_is_refused_before_loading(qtool, built, monkeypatch, change):
    here = compiled.this_platform()
    monkeypatch.setattr(compiled, "this_platform", lambda: here | change)
    copy = Path(shutil.copy(built, "unloaded" + built.suffix))
    qtool("generate", copy, "--prompt", "a").refused(3, *change.values(), "xport it again")
    assert "unloaded" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("kept", [0, 100, 200_000, -5000])
def test_a_cut_copy_is_named(qtool, built, kept):
    cut = Path(f"cut{kept}{built.suffix}")
    cut.write_bytes(built.read_bytes()[:kept])
    qtool("generate", cut, "--prompt", "a").refused(2, cut, "cut short")


def test_damaged_weights_do_not_run(qtool, built):
    data = bytearray(built.read_bytes())
    rope = tiny.runner(built.with_name("quantized"), own_kernels=True).decoder.branches.rope
    data[data.index(rope[0, 9].numpy().tobytes())] ^= 1
    copy = Path(f"damaged{built.suffix}")
    copy.write_bytes(data)
    qtool("generate", copy, "--prompt", "a").refused(2, copy, "damaged")


def test_a_foreign_library_is_not_loaded(qtool):
    qtool("generate", torch._C.__file__, "--prompt", "a").refused(2, "not written by qtool")


@pytest.mark.parametrize("built", ["so"], indirect=True)
def test_the_stack_is_not_executable(built):
    data = built.read_bytes()
    table, size, count = struct.unpack_from("<Q14xHH", data, 0x20)
    flags = dict(struct.unpack_from("<II", data, table + index * size) for index in range(count))
    gnu_stack = 0x6474E551
    read_and_write = 6
    assert flags[gnu_stack] == read_and_write


def test_a_wrong_artifact_is_exit_4_and_is_not_kept(qtool, model, monkeypatch):
    compile_decoder = compilation.compile_decoder

    def spoil(module, *rest):
        module.decoder.branches.rope = module.decoder.branches.rope.flip(-2)
        return compile_decoder(module, *rest)

    monkeypatch.setattr(compilation, "compile_decoder", spoil)
    Path("old.so").write_text("kept")
    qtool("export", model, "--quant", "int8", "-o", "old.so", "--force").refused(4, "failed verification")
    assert Path("old.so").read_text() == "kept"
    assert list(Path().rglob("*.so")) == [Path("old.so")]


@pytest.mark.parametrize("built", ["so"], indirect=True)
def test_a_float_model_equals_transformers_under_a_name_that_was_loaded_before(qtool, tmp_path, built):
    earlier = load(Path(shutil.copy(built, "tiny.so")))
    earlier_logits = earlier.advance_to_cpu([5, 6, 7], 0)
    model = tiny.write(tmp_path / "tiny", "mistral", sliding_window=9)
    result = qtool("export", model, "--force", "--json").json
    assert result["path"].endswith("/tiny.so") and result["verification"]["distance_plain_torch"] < 1e-4
    assert artifact.read(Path("tiny.so")).facts.max_seq_length == 256
    logits = torch.cat(list(load(Path("tiny.so")).every_logit(tiny.IDS)))
    assert_close(logits, tiny.transformers_logits(model), atol=2e-3, rtol=0)
    assert built.read_bytes()[-8:] != Path("tiny.so").read_bytes()[-8:]  # Code knows its weights by these.

    shutil.copyfile(built, "tiny.so")  # This keeps the inode, as cp does.
    for runner in (earlier, load(Path("tiny.so"))):
        assert torch.equal(runner.advance_to_cpu([5, 6, 7], 0), earlier_logits)


@pytest.mark.thorough
@pytest.mark.parametrize("built", ["pt2"], indirect=True)
def test_a_package_under_a_name_that_was_loaded_before_is_the_new_model(qtool, model, built):
    earlier = load(Path(shutil.copy(built, "a.pt2")))
    earlier_logits = earlier.advance_to_cpu([5, 6, 7], 0)
    assert qtool("export", model, "--dtype", "bf16", "-o", "a.pt2", "--force", "--no-verify").code == 0
    logits = torch.cat(list(load(Path("a.pt2")).every_logit(tiny.IDS)))
    assert tiny.kl(tiny.transformers_logits(model), logits) < 0.01
    assert torch.equal(earlier.advance_to_cpu([5, 6, 7], 0), earlier_logits)


@pytest.mark.thorough
def test_constants_over_two_gigabytes(qtool, tmp_path):
    if shutil.disk_usage(tmp_path).free < 12 << 30 or os.sysconf("SC_PHYS_PAGES") * 4096 < 16 << 30:
        pytest.skip("needs 12 GiB of disk and 16 GiB of memory")
    rows = 160_000
    model = tiny.configure(tiny.write(tmp_path / "big", hidden_size=2048), vocab_size=rows)
    names = ("model.embed_tokens.weight", "lm_head.weight")
    tiny.edit(model, lambda t: t.update({name: t[name][:500].repeat(rows // 500, 1) for name in names}))
    tokenizer = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer["model"]["vocab"] |= {f"<unused{index}>": index for index in range(tiny.TOKENS, rows)}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    try:
        assert (size := qtool("export", model, "--json").json["size_bytes"]) > 2**31
        bench = [sys.executable, "-m", "qtool", "bench", "big.so", "--json", "--repeats", "1"]
        used = json.loads(subprocess.check_output([*bench, "--prompt-tokens", "2", "--new-tokens", "2"]))
        assert size < used["peak_memory_bytes"] < 1.25 * size  # The weights are held once.
        logits = load(Path("big.so")).advance_to_cpu([rows - 1, 6], 0)
        expected = tiny.logits(tiny.write(tmp_path / "small", hidden_size=2048), [499, 6])
        assert_close(logits[-500:], expected[-1, :500], atol=1e-3, rtol=0)
    finally:
        shutil.rmtree(model)
        Path("big.so").unlink(missing_ok=True)


def test_no_compiler_stops_an_export_early_and_only_slows_generation(model, tmp_path):
    def run(*arguments):
        environment = os.environ | {"CXX": "absent-compiler", "QTOOL_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "qtool", *arguments, model]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    refused = run("export", "--quant", json.dumps(SPEC))
    assert (
        refused.returncode == 3 and "absent-compiler" in refused.stderr and "Quantizing" not in refused.stderr
    )
    result = json.loads(run("generate", "--prompt", "The man", "--max-new-tokens", "1", "--json").stdout)
    assert result["kernels"] == ["reference"] and "plain torch" in result["warnings"][0]
    expected = tiny.transformers_logits(model, NativeModel(model).tokenizer.encode("The man"))[
        -1, : tiny.TOKENS
    ]
    assert result["samples"][0]["tokens"] == [int(expected.argmax())]
