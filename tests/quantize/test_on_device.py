"""Quantizing, sampling and stepping on a device that is not the CPU."""

import itertools
import json
from dataclasses import replace

import pytest
import torch

from qtool.errors import InputError, UnavailableError
from qtool.hub import resolve
from qtool.kernels import reference
from qtool.kernels.gpu.launch import Launch
from qtool.models.native import NativeModel
from qtool.numerics import precision
from qtool.numerics.grids import grid_of
from qtool.quantize.calibration import activation_store
from qtool.quantize.job import JobOptions, plan_job
from qtool.quantize.methods import gptq, hessian, loops
from qtool.quantize.run import run_job
from qtool.quantize.sources import partial_forward
from qtool.runtime.sampling import Sampler, Sampling
from qtool.spec import Scheme, load_spec
from tests.helpers import fake_device, tiny
from tests.helpers.fake_device import DEVICE

pytestmark = pytest.mark.gpu_offline
FEW = {"calibration_limit": 8, "calibration_seq_length": 48}
GPTQ = {"linear:int4-gptq": {"groupsize": 32, **FEW}}
AWQ = {
    "linear:int4-awq": {"groupsize": 32, **FEW},
    "embedding": {"bitwidth": 8},
    "kv_cache": {"dtype": "fp8"},
}
_names = itertools.count()


@pytest.fixture
def model(tmp_path):
    return tiny.write(tmp_path / "tiny", "qwen2", num_hidden_layers=1, hidden_size=64, intermediate_size=96)


def quantize(model, spec, device=DEVICE, batch_size=8):
    (folder := model.with_name(f"quantized-{next(_names)}")).mkdir()
    options = JobOptions(device=torch.device(device), batch_size=batch_size)
    job = plan_job(NativeModel(model), resolve(str(model)), load_spec(json.dumps(spec)), options=options)
    run_job(job, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        GPTQ,
        AWQ,
        {"linear:hqq": {}},
        {"linear:int8-sq": FEW},
        {"linear:fp8": {"activations": "static", **FEW}},
        {"linear:auto": {"bits": 5, **FEW}},
    ],
)
def test_each_method_gives_the_cpus_result_with_its_activations_on_the_host(model, monkeypatch, spec):
    monkeypatch.setattr(activation_store, "_RESIDENT_SHARE", -1)
    # Both sides use the same ops, so that few codes flip. test_cpu_ops.py compares the CPU's own with them.
    monkeypatch.setattr(partial_forward, "cpu_ops", reference)
    with fake_device.present() as memory:
        folder = quantize(model, spec)
    expected = tiny.logits(quantize(model, spec, "cpu"))
    # Attention adds in another order there. That can flip a code, whose error GPTQ then moves onto others.
    assert memory.peak and tiny.kl(expected, tiny.logits(folder)) < tiny.kl(tiny.logits(model), expected) / 4


@pytest.mark.slow
@pytest.mark.parametrize("users_own", ["none", pytest.param("tf32", marks=pytest.mark.thorough)])
def test_products_take_tensor_cores_but_the_factor_never_does(model, monkeypatch, request, users_own):
    monkeypatch.setattr(precision, "has_tf32", lambda device: device == DEVICE)
    settings = torch.backends.cuda.matmul
    settings.fp32_precision = users_own
    request.addfinalizer(lambda: setattr(settings, "fp32_precision", "none"))
    with fake_device.present() as memory:
        folder = quantize(model, GPTQ)
    assert settings.fp32_precision == users_own
    assert {"mm", "addmm_", "baddbmm_"} <= set(memory.rounded)
    assert not [op for op in memory.rounded if "linalg" in op and "norm" not in op]
    original = tiny.logits(model)
    in_float32 = tiny.kl(original, tiny.logits(quantize(model, GPTQ, "cpu")))
    assert tiny.kl(original, tiny.logits(folder)) < 1.25 * in_float32


def test_nvidias_variable_keeps_products_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert precision.has_tf32(torch.device("cuda"))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not precision.has_tf32(torch.device("cuda"))


def launches_to_solve(monkeypatch, chosen, grid, columns):
    """Counts torch's ops and our kernels. Those are not run, and their results are ones."""
    monkeypatch.setattr(gptq, "loops_for", lambda grid, device: chosen)
    factored = hessian.factorize(torch.eye(columns), 0.01, True, gptq.swept_together(grid.scheme))
    with fake_device.present() as memory, monkeypatch.context() as patch:

        def run(launch):
            memory.launches += 1

        patch.setattr(Launch, "run", run)
        patch.setattr(torch.Tensor, "new_empty", lambda self, *shape: uncounted_ones(memory, self, *shape))
        fields = {name: getattr(factored, name).to(DEVICE) for name in ("gram", "U", "sweep_order")}
        gptq.solve(torch.randn(2, columns).to(DEVICE), replace(factored, **fields), grid, blocksize=128)
    return memory.launches


def uncounted_ones(memory, like, *shape):
    memory.launches -= 1
    return like.new_ones(*shape) if len(shape) == 1 else like.new_ones(shape)


@pytest.mark.parametrize("scheme, most", [(Scheme(bits=4, groupsize=128), 1.5), (Scheme.on("q4_k"), 4)])
def test_the_kernels_leave_few_launches_for_each_column(seed, monkeypatch, scheme, most):
    grid = grid_of(scheme, torch.float16, signed_scales=True)
    assert launches_to_solve(monkeypatch, loops.KERNELS, grid, columns=512) < most * 512


def test_the_switch_for_tf32_still_follows_the_general_one_afterwards(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with pytest.raises(KeyboardInterrupt), precision.full_precision():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        raise KeyboardInterrupt
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_activations_take_up_to_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(activation_store, "free_bytes", lambda device: 80 << 30)
    assert activation_store.place(40 << 30, DEVICE, offload=False) == "device"
    assert activation_store.place(41 << 30, DEVICE, offload=False) == "disk"
    assert activation_store.place(1 << 20, DEVICE, offload=True) == "host"


def test_large_activations_that_leave_the_device_go_to_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(activation_store, "_HOST_BYTES", 0)
    seen = []
    with fake_device.present() as memory:
        table = torch.arange(1000.0)[:, None].to(DEVICE)
        sequences = [list(range(500)), list(range(500, 1000))]
        store = activation_store.ActivationStore((table, table), sequences, 1, DEVICE, scratch=tmp_path)
        before = memory.used
        monkeypatch.setattr(activation_store, "free_bytes", lambda device: 0)
        store.leave_room(1)
        assert before - memory.used == activation_store.stream_bytes(1000, hidden=1)
        store.each(lambda batch: seen.extend(batch.quantized_stream.flatten().tolist()))
    assert seen == list(range(1000)) and store._spill.free_bytes == 0


@pytest.mark.slow
def test_out_of_memory_halves_the_batch_and_counts_each_token_once(model, caplog):
    expected = tiny.logits(quantize(model, AWQ, "cpu", batch_size=1))
    failures = iter([False, True, False, False, False, True, False, False, False, True, False, True])

    def refuses(op, size):  # at late steps of a pass, when earlier batches have already been added
        return op is torch.ops.aten.rsqrt.default and next(failures, False)

    with fake_device.present(refuses):
        folder = quantize(model, AWQ)
    assert tiny.kl(expected, tiny.logits(folder)) < 1e-4
    assert (
        "halved, to 4" in caplog.text and "halved, to 1" in caplog.text and "move to the host" in caplog.text
    )


@pytest.mark.slow
def test_activations_leave_before_a_solve_that_would_not_fit(model, monkeypatch, caplog):
    free = iter([1 << 30, 1 << 30, 1 << 10])
    monkeypatch.setattr(activation_store, "free_bytes", lambda device: next(free))
    with fake_device.present():
        quantize(model, AWQ)
    assert caplog.text.count("move to the host") == 1


def test_a_step_is_retried_on_exactly_the_tokens_that_are_left():
    table, sequences = torch.arange(40.0)[:, None], [list(range(n, n + 4)) for n in range(0, 40, 4)]
    held, seen, attempts = (
        activation_store.ActivationStore((table, table), sequences, 5, torch.device("cpu")),
        [],
        itertools.count(),
    )

    def step(batch):
        if next(attempts) in (1, 3):
            raise torch.OutOfMemoryError
        seen.extend(batch.float_stream.flatten().tolist())

    held.each(step)
    assert seen == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize(
    "op, remedy",
    [(torch.ops.aten.silu.default, "calibration_seq_length"), (torch.ops.aten.triu.default, "device='cpu'")],
)
def test_when_nothing_helps_the_option_is_named(model, op, remedy):
    with fake_device.present(lambda found, size: found is op), pytest.raises(UnavailableError, match=remedy):
        quantize(model, AWQ)


@pytest.mark.thorough
def test_gptq_of_llama_3_8b_would_fit_in_8_gib(tmp_path, monkeypatch):
    """A sixteenth of every width, and of the sequences' length, is a 256th of every matrix."""
    monkeypatch.setattr(activation_store, "_RESIDENT_SHARE", -1)
    sizes = {"vocab_size": 8016, "hidden_size": 256, "intermediate_size": 896, "head_dim": 64}
    model = tiny.write(
        tmp_path / "8b", "llama", torch.bfloat16, num_hidden_layers=1, num_key_value_heads=1, **sizes
    )
    with fake_device.present() as memory:
        quantize(
            model, {"linear:int4-gptq": {"calibration_limit": 4, "calibration_seq_length": 32}}, batch_size=2
        )
    assert 256 * memory.peak < 8 << 30


@pytest.mark.slow
def test_device_memory_follows_one_block(tmp_path, monkeypatch):
    monkeypatch.setattr(activation_store, "_RESIDENT_SHARE", -1)
    peaks = []
    for layers, sequences in ((1, 8), (3, 16)):
        model = tiny.write(tmp_path / str(layers), num_hidden_layers=layers)
        with fake_device.present() as memory:
            quantize(model, {"linear:int4-awq": FEW | {"calibration_limit": sequences}}, batch_size=2)
        peaks.append(memory.peak)
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.8},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1, "top_p": 0.8},
        {"temperature": 1, "top_k": 900, "top_p": 0.3},
        {"temperature": 2, "min_p": 0.1},
        {"temperature": 2, "top_p": 0.5, "min_p": 0.2},
        {"temperature": 1e-40},
    ],
)
def test_sampling_on_a_device_draws_what_the_host_draws_and_waits_once(seed, settings):
    host, device = (Sampler(Sampling(**settings, seed=3), 500) for _ in range(2))
    rows = 3 * torch.randn(30, 512)
    rows[:, 500:], rows[:, ::7] = 99, -torch.inf
    expected = [host(row) for row in rows]
    with fake_device.present() as memory:
        assert [device(row.to(DEVICE)) for row in rows] == expected and memory.waits == len(rows)
        rows[0, 5] = torch.nan
        with pytest.raises(InputError, match="not finite"):
            device(rows[0].to(DEVICE))
