"""A kernel that is wrong or does not build is passed over, with a notice, and doctor says so."""

from itertools import pairwise

import pytest
import torch

from qtool.errors import UnavailableError
from qtool.kernels import Backend, reference, selftest
from qtool.kernels.cpu import cpu_kernel
from qtool.kernels.gpu import cuda_kernel, ops, triton_kernel
from qtool.spec import Scheme
from tests.helpers import fake_driver, gpu, tiny
from tests.helpers.kernel_cases import CPU

pytestmark = pytest.mark.gpu_offline


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    for name in ("check_kernel", "check_ops"):
        monkeypatch.setattr(selftest, name, getattr(selftest, name).__wrapped__)


def stand_in(monkeypatch, kernel, matmul=reference.matmul):
    monkeypatch.setattr(kernel, "missing", lambda device: None)
    for name, function in {
        "pack": reference.pack,
        "read_rows": reference.read_rows,
        "matmul": matmul,
    }.items():
        monkeypatch.setattr(kernel, name, function)


def one_token_is_off(x, *rest):
    return reference.matmul(x, *rest) * (1.1 if len(x) == 1 else 1)


def prompts_lack_their_bias(x, w, bias, residual):
    return reference.matmul(x, w, None if len(x) > 32 else bias, residual)


def does_not_build(*arguments):
    raise UnavailableError("nvcc was not found.")


@pytest.mark.parametrize(
    "matmul, reason",
    [
        (one_token_is_off, "is 10% off"),
        (prompts_lack_their_bias, "is wrong here"),
        (lambda *arguments: reference.matmul(*arguments) * torch.nan, "is wrong here"),
        (does_not_build, "nvcc was not found"),
    ],
)
def test_the_next_kernel_serves(monkeypatch, caplog, matmul, reason):
    monkeypatch.setattr(selftest, "check_ops", lambda *arguments: None)
    w = gpu.weight("int4", 7, 96, 32, torch.float16)
    for first, second, chosen in [
        (reference.matmul, matmul, cuda_kernel),
        (matmul, reference.matmul, triton_kernel),
        (matmul, matmul, reference),
    ]:
        (
            stand_in(monkeypatch, cuda_kernel, first),
            stand_in(monkeypatch, triton_kernel, second),
            caplog.clear(),
        )
        backend = Backend(CPU, torch.float16, kind="cuda")
        assert backend.pack(w)[0] is backend.pack(w)[0] is chosen and backend.used == {chosen.NAME: 2}
        assert (
            len(backend.fallbacks)
            == len(caplog.records)
            == [cuda_kernel, triton_kernel, reference].index(chosen)
        )
        assert all(reason in each for each in backend.fallbacks)
    assert "Falling back to the triton kernel" in caplog.text and "Falling back to plain torch" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [cuda_kernel, triton_kernel], ids=lambda kernel: kernel.NAME)
def test_the_real_kernels_pass(monkeypatch, kernel):
    fake_driver.install(monkeypatch)
    assert (
        selftest.check_kernel(kernel, Scheme(bits=4, groupsize=64), torch.bfloat16, torch.bfloat16, CPU)
        is None
    )


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_the_real_attention_passes_in_bf16(fp8):
    assert (
        selftest.check_ops(ops, torch.bfloat16, gpu.DEVICE, selftest.AttentionForm(1, 128, True, True, fp8))
        is None
    )


def test_a_fault_that_ends_the_use_of_a_gpu_names_its_cause_and_the_way_round(monkeypatch):
    def fault(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access\nCompile with `TORCH_USE_CUDA_DSA`.")

    stand_in(monkeypatch, cuda_kernel, fault)
    monkeypatch.setattr(torch, "ones", fault)
    with pytest.raises(
        UnavailableError, match=r"illegal memory access\. Run again with QTOOL_SKIP_KERNELS=cuda"
    ):
        selftest.check_kernel(cuda_kernel, Scheme(bits=4, groupsize=64), torch.float16, torch.float16, CPU)


@pytest.mark.parametrize("forgets", [False, True])
def test_only_wrong_attention_gives_way_to_torch(monkeypatch, caplog, forgets):
    def attention(qkv, positions, rope, cache, *, sequence_starts, slots, arrivals, **settings):
        outputs = []
        for (start, end), slot in zip(pairwise(sequence_starts.tolist()), slots.tolist(), strict=True):
            own = positions[start:end] - positions[start] if forgets else positions[start:end]
            outputs.append(reference.attention(qkv[start:end], own, rope, cache[slot], **settings))
        return torch.cat(outputs)

    monkeypatch.setattr(ops, "new_cache", reference.new_cache)
    monkeypatch.setattr(ops, "attention", attention)
    monkeypatch.setattr(ops, "rms_norm", reference.rms_norm)
    monkeypatch.setattr(ops, "gated_activation", reference.gated_activation)
    assert Backend(gpu.DEVICE, torch.float32, kind="xpu").ops is (reference if forgets else ops)
    assert ("triton-ops kernel is wrong" in caplog.text) == forgets


def test_a_wrong_cpu_product_leaves_a_right_model(qtool, model, monkeypatch):
    expected = tiny.transformers_logits(model)
    monkeypatch.setattr(cpu_kernel, "matmul", one_token_is_off)
    runner = tiny.runner(model, own_kernels=True)
    assert (
        runner.kernels == ["reference"]
        and gpu.distance(runner.advance_to_cpu(tiny.IDS, 0), expected[-1]) < 1e-4
    )
    states = {k["state"] for k in qtool("doctor", "--json").json["kernels"] if k["case"].startswith("int4")}
    assert states == {"failed"}


def test_doctor(qtool, monkeypatch):
    found = qtool("doctor", "--device", "cpu", "--json").json
    assert {kernel["state"] for kernel in found["kernels"] if kernel["kernel"] == "cpu"} == {"ok"}
    assert {tool["name"]: tool["found"] for tool in found["tools"]}["torch"] == torch.__version__
    monkeypatch.setenv("QTOOL_SKIP_KERNELS", "Triton, cpu")
    shown = qtool("doctor")
    assert (
        shown.code == 0 and "skipped" in shown.out and "QTOOL_SKIP_KERNELS names the cpu kernel" in shown.out
    )
    qtool("doctor", "--device", "cuda:99").refused(3, "no cuda:99 device")
