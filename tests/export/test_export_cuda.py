"""CUDA artifacts without a GPU: the traced graph, the plan, and an artifact on a stand-in driver."""

import gc
import operator
import os
import subprocess
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from qtool.errors import CheckError, InputError, UnavailableError
from qtool.export.aoti import compilation, cuda, launch_plan
from qtool.export.compiled import Compiled
from qtool.export.exporter import ExportSettings
from qtool.export.sizes import OutputDescription
from qtool.export.verify import logits as verify
from qtool.export.verify import plain_torch
from qtool.formats import artifact
from qtool.formats.manifest import Manifest
from qtool.kernels import reference
from qtool.kernels.cpu import build
from qtool.kernels.gpu import driver, optimizations, toolkit
from qtool.models.native import NativeModel
from qtool.runtime import loading
from qtool.runtime.replay.activations import allocated_bytes, place_activations
from qtool.runtime.replay.inputs import StepShape
from qtool.runtime.replay.recording import record_step, storage_id
from qtool.runtime.runners import aoti as compiled
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import fake_driver, gpu, tiny
from tests.helpers.c_library import Library

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="plays the driver"),
]
SPEC = {
    "linear:int4": {"groupsize": 32},
    "overrides": [{"match": "*.k_proj", "use": {"linear:int8": {}}}],
}


@pytest.fixture
def fake(monkeypatch):
    gpu.skip_self_tests(monkeypatch)
    return fake_driver.install(monkeypatch)


@pytest.fixture
def folder(qtool, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    source = tiny.write(tmp_path / "source", "qwen2", torch.float16, **sizes)
    assert qtool("quantize", source, "--quant", SPEC, "-o", tmp_path / "quantized").code == 0
    return tmp_path / "quantized"


def record(decoder, tokens):
    return record_step(decoder, decoder.new_cache(), StepShape(tokens), head=decoder.logits)


@pytest.mark.slow
def test_the_graph_on_a_cuda_device_is_one_op_of_ours():
    device = torch.device("cuda:0")
    with FakeTensorMode():
        program, _ = compilation.trace(
            cuda.Player(torch.empty(640, dtype=torch.uint8, device=device), 512), device
        )
    (call,) = (node for node in program.graph.nodes if node.target is cuda.replay_op())
    others = {node.target for node in program.graph.nodes if node.op == "call_function"} - {call.target}
    assert others <= {torch.ops.aten.sym_size.int}
    tokens = call.args[0].meta["val"]
    logits = call.meta["val"]
    assert [str(size) for size in logits.shape] == [str(tokens.shape[0]), "512"]
    assert logits.dtype == torch.float32
    assert logits.device == device


@pytest.mark.slow
def test_a_step_is_made_of_our_fused_kernels_alone(fake, folder):
    decoder = gpu.decoder(folder, 256, "cuda", self_contained=True)
    names = [launch.kernel.partition(".")[2] for launch in record(decoder, 1).launches]
    mixed_qkv = ["matmul", "gemv", "matmul", *["copy_rows"] * 3]
    assert names == [
        *("read_rows", "rms_norm", *mixed_qkv, "attend", "matmul"),
        *("matmul", "matmul", "gemv"),
    ]


@pytest.mark.parametrize(
    "norm",
    [
        reference.rms_norm,
        lambda x, weight, eps: x.mul_(2),
        lambda x, weight, eps: operator.iadd(x, 1),
        lambda x, weight, eps: torch.neg(x, out=x),
        lambda x, weight, eps: operator.setitem(x, 0, 1) or x,
        lambda x, weight, eps: x.T.contiguous().T,
    ],
    ids=["reference", "in place", "+=", "out", "assignment", "copy"],
)
def test_arithmetic_by_torch_is_refused_since_a_plan_would_lack_it(fake, tmp_path, norm):
    decoder = gpu.decoder(tiny.write(tmp_path / "tiny", num_hidden_layers=1), 16, self_contained=True)
    decoder.branches[0].norm.ops = SimpleNamespace(rms_norm=norm)
    with optimizations.disabled("fused-norm"), pytest.raises(UnavailableError, match="cannot hold torch's"):
        record(decoder, 4)


def test_no_kernel_is_compiled_anew_for_another_size_of_cache(fake, folder):
    def variants(capacity):
        decoder = gpu.decoder(folder, capacity, "cuda", self_contained=True)
        return {launch.compilation_key() for tokens in (1, 5) for launch in record(decoder, tokens).launches}

    assert variants(7) == variants(208) == variants(5000)


def test_an_artifacts_kernels_are_compiled_without_the_paths_of_their_source(fake, folder):
    def compile_kernel(launch):
        assert os.environ.get("TRITON_DISABLE_LINE_INFO") == "1"
        return fake.compile(launch)

    assert launch_plan.make_launch_plan(
        gpu.decoder(folder, 1, "cuda", self_contained=True), compile_kernel
    ).kernels


def test_the_hosts_copy_of_the_weights_is_gone_before_inductor_makes_its_own(tmp_path, monkeypatch):
    made = launch_plan.LaunchPlan(b"", torch.zeros(64, dtype=torch.uint8), [])
    on_host = weakref.ref(made.weights)
    alive = []
    monkeypatch.setattr(build, "run_compiler", lambda *arguments, folder: None)
    monkeypatch.setattr(
        compilation, "compile_module", lambda *arguments, **options: alive.append(on_host() is not None)
    )
    cuda.compile_plan(
        made, vocab_size=512, device=torch.device("meta"), format="so", payload=b"", work=tmp_path
    )
    assert alive == [False]


def test_the_estimate_counts_inductors_two_copies_and_the_cache(model):
    def needs(size, length=0):
        contents = OutputDescription.of(NativeModel(model), None, length)
        return Compiled("so").estimate(contents, ExportSettings(length, device=torch.device("cuda:0")), size)

    assert needs(5 << 30).host - needs(4 << 30).host == 2 << 30
    cached_values = 2 * 2 * 2 * 16 * 1000  # Keys and values, layers, heads, their width, and positions.
    assert needs(1 << 30, 1000).device - needs(1 << 30).device >= 2 * cached_values


@pytest.mark.slow
def test_an_artifact_replays_its_plan(fake, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(launch_plan, "STEP_TOKENS", (1, 4, 6))
    monkeypatch.setattr(launch_plan, "HEAD_ROWS", 4)
    gpu.use_large_tiles(monkeypatch)
    decoder, ids = gpu.decoder(folder, 130, "cuda", self_contained=True), tiny.IDS[:10]
    made, expected = (
        launch_plan.make_launch_plan(decoder, fake.compile),
        tiny.transformers_logits(folder, ids),
    )
    (work := tmp_path / "build").mkdir()
    manifest = Manifest(artifact={"max_seq_length": 130, "vocab_size": 512})
    payload = artifact.bundle({"qtool.json": manifest.encode()})
    path = cuda.compile_plan(made, vocab_size=512, device=gpu.DEVICE, format="so", payload=payload, work=work)
    # Inductor's code for CUDA calls the driver, and cannot be loaded unless the file names that library.
    assert "[libcuda.so.1]" in subprocess.check_output(["readelf", "--dynamic", path], text=True)
    first, second = (torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1) for _ in range(2))

    def run(model, tokens, positions):
        return model.run([torch.tensor([tokens]).long(), torch.tensor(list(positions)).long()])[0][0]

    fake.variable("load_status").value = 209
    with pytest.raises(RuntimeError):
        run(first, ids[:1], [0])
    fake.variable("load_status").value = fake.variable("graph_launches").value = 0
    assert gpu.distance(run(first, ids[:9], range(9)), expected[8]) < 0.01  # six tokens, then three of four
    for tokens, positions in [
        ([512], [0]),
        ([-1], [0]),
        ([1], [10]),
        ([1], [-1]),
        ([1, 2], [0, 2]),
        ([1, 2], [0]),
        ([], []),
        ([1] * 131, range(131)),
    ]:
        with pytest.raises(RuntimeError):
            run(first, tokens, positions)
    with pytest.raises(RuntimeError):
        run(second, ids[9:], [9])  # it has a cache of its own
    logits = run(first, ids[9:], [9])
    assert gpu.distance(logits, expected[9]) < 0.01 and fake.variable("graph_launches").value == 3
    eager = EagerRunner(decoder)
    eager.advance_to_cpu(ids[:9], 0)
    assert gpu.distance(logits, eager.advance_to_cpu(ids[9:], 9)) < 0.005
    again = tiny.IDS[20:23]  # over the used cache
    assert gpu.distance(run(first, again, range(3)), tiny.transformers_logits(folder, again)[-1]) < 0.01

    # A row of tokens gets a row of logits. The rows span two steps, and nine fill the head twice.
    for shape in [(3, 3), (9, 1)]:
        rows = first.run([torch.tensor(ids[:9]).view(shape), torch.arange(9)])[0]
        assert rows.shape == (shape[0], 512)
        assert gpu.distance(rows, expected[shape[1] - 1 : 9 : shape[1]]) < 0.01
    with pytest.raises(RuntimeError):
        first.run([torch.tensor([[1, 2], [3, 4]]), torch.arange(2)])

    held = fake.variable("allocations").value
    with Library(path).model(skip_checksum=1) as in_c:
        assert gpu.distance(in_c.step(ids[:3], rows=2), expected[1:3]) < 0.01
    assert fake.variable("allocations").value == held
    del first
    gc.collect()
    assert fake.variable("allocations").value == held - 1
    with pytest.raises(RuntimeError):  # A new copy may lie where the dropped one did, but starts empty.
        run(torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1), ids[3:4], [3])


def test_activations_share_memory_only_when_their_lives_do_not_overlap(fake, tmp_path):
    decoder = gpu.decoder(tiny.write(tmp_path / "deep", num_hidden_layers=6), 64, self_contained=True)
    program = record(decoder, 16)
    offsets, end = place_activations(program, 512)
    moments = [[program.inputs], *(launch.arguments for launch in program.launches)]
    moments.append([program.hidden, program.logits])
    owner_of_byte = torch.zeros(end, dtype=torch.int64)
    written = set()
    for arguments in moments:
        activations = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_meta]
        sizes = {storage_id(tensor): allocated_bytes(tensor) for tensor in activations}
        places = {
            storage: slice(offsets[storage], offsets[storage] + size) for storage, size in sizes.items()
        }
        for storage in places.keys() - written:
            owner_of_byte[places[storage]] = storage
        written |= places.keys()
        assert all((owner_of_byte[place] == storage).all() for storage, place in places.items())
    assert min(offsets.values()) == 512
    assert end < 3 * 16 * 320 * 4


def test_the_wrong_gpu_is_refused_before_any_code_is_loaded(tmp_path, monkeypatch):
    facts = {"device": "cuda", "cuda_arch": "sm_86", "max_seq_length": 8, "vocab_size": 8}
    facts["platform"] = compiled.this_platform()
    found = artifact.Artifact(tmp_path / "a.so", "so", Manifest(artifact=facts), {})
    with pytest.raises(UnavailableError, match=r"sm_86, and torch .* sees no such GPU"):
        compiled.CompiledRunner(found, 8)
    gpus = {torch.device("cuda", index): capability for index, capability in enumerate([80, 90, 89])}
    monkeypatch.setattr(compiled, "present_devices", lambda: list(gpus))
    monkeypatch.setattr(driver, "capability", gpus.get)
    assert compiled.choose_gpu(found, None).index == 2
    assert (
        compiled.choose_gpu(
            replace(found, manifest=Manifest(artifact=facts | {"cuda_arch": "sm_90"})), "cuda"
        ).index
        == 1
    )
    with pytest.raises(UnavailableError, match=r"cuda:1 is sm_90. Export it again"):
        compiled.choose_gpu(found, "cuda:1")
    monkeypatch.setattr(artifact, "read", lambda path: found)
    with pytest.raises(InputError, match="built for an NVIDIA GPU"):
        loading.open_model(found.path, "cpu")


def test_verification_sees_a_fault_of_long_prompts_alone(tmp_path, monkeypatch):
    model = NativeModel(tiny.write(tmp_path / "tiny", max_position_embeddings=512))
    calls = plain_torch.probe_calls(model, 512, long_prompt=True)
    assert max(len(positions) for _, positions in calls) > max(launch_plan.STEP_TOKENS)
    assert int(plain_torch.probe_calls(model, 64, long_prompt=True)[-1][1]) == 63
    plain = plain_torch.run_plain(model, calls)

    def check(logits):
        """The uncompiled kernels have the artifact's fault too."""
        torch.save(logits, tmp_path / "logits.pt")
        return verify.check(tmp_path, "pt2", verify.Expected(calls, logits, plain, True), tmp_path)

    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: SimpleNamespace(returncode=0))
    assert check(plain.logits)["distance_plain_torch"] == 0
    with pytest.raises(CheckError, match="plain torch"):
        check(torch.cat([plain.logits[:-2], plain.logits[-2:].flip(1)]))


def test_the_toolkit_is_found_behind_a_link_and_cuda_home_wins(tmp_path, monkeypatch):
    for home, headers in (("linked", "."), ("named", "."), ("conda", "targets/x86_64-linux")):
        for name in ("bin/nvcc", f"{headers}/include/cuda_runtime.h"):
            (file := tmp_path / home / name).parent.mkdir(parents=True)
            file.touch(0o700)
    (tmp_path / "nvcc").symlink_to(tmp_path / "linked/bin/nvcc")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.chdir(tmp_path)
    for home, found in (("absent", "linked"), ("named", "named"), ("conda", "conda/targets/x86_64-linux")):
        monkeypatch.setenv("CUDA_HOME", home)
        assert toolkit.find_home() == tmp_path / found


def test_a_torch_without_the_march_option_still_builds_for_old_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.list_options", lambda: ["cpp.cxx"])
    options = compilation._compiler_options(tmp_path)
    command = [options["cpp.cxx"][1], "-march=native", "-dM", "-E", "-x", "c++", "/dev/null"]
    macros = subprocess.check_output(command, text=True)
    assert "cpp.march" not in options and "__cplusplus" in macros
    assert "__AVX__" not in macros and "__ARM_FEATURE_DOTPROD" not in macros
