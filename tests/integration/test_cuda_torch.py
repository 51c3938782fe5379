"""qtool on real CUDA builds of torch, the oldest and the newest, with a pretend H100 that runs no kernel."""

import json
import os
import re
import subprocess

import pytest
import torch

from qtool import api
from qtool.models.native import NativeModel
from tests.helpers import families, tiny
from tests.helpers.paths import ROOT
from tests.helpers.pretend_gpu.machine import TORCHES, machine_or_skip

pytestmark = [pytest.mark.gpu_offline, pytest.mark.thorough]

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
GPTQ = json.dumps({"linear:int4-gptq": {"calibration_limit": 2}})
PROMPT = ("--prompt", "the lamp and the lamp and the lamp and the", "--max-new-tokens", 8)


@pytest.fixture(scope="module", params=TORCHES)
def machine(request):
    return machine_or_skip(request.param)


def never_stopping(folder):
    """Where no kernel runs, the likeliest token is 0, which would end each answer at once."""
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|stop|>"}))
    return tiny.configure(folder, eos_token_id=tiny.SECOND_END)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "float"
    return never_stopping(tiny.write(folder, dtype=torch.bfloat16, **SIZES))


@pytest.fixture(scope="module")
def quantized(floats):
    return api.quantize(floats, "int4", floats.parent / "int4", max_kl=None).path


def qtool_on(machine, *arguments, **variables):
    """Return the run, in which the GPU must have refused nothing, and the command's result."""
    options = ("--device", "cuda", "--json", "--debug")
    run = machine.run(machine.python, "-m", "qtool", *arguments, *options, **variables)
    assert run.code == 0, run.err[-4000:]
    assert not run.refusals
    return run, json.loads(run.out)


def test_the_pretend_gpu_notices_each_misuse(machine):
    run = machine.run(machine.python, "-m", "tests.helpers.pretend_gpu.misuses")
    assert run.code == 0, run.err[-4000:]
    assert run.refusals == [
        "store_one: a pointer is freed, or is the host's",
        "store_one: it needs another number of threads",
        "store_one: it asks for too much shared memory",
        "store_one: it is dependent, but never waits",
        "cudaDeviceSynchronize during a capture",
        "store_one: a pointer is freed, or is the host's",
        "cuMemAlloc_v2 in a thread that has no context",
        "a process that was forked after its parent had started CUDA",
        "cuCtxResetPersistingL2Cache, which it does not imitate",
    ]


def test_each_token_is_one_graph_of_our_kernels_that_overlap_and_sample(machine, quantized):
    run, result = qtool_on(machine, "generate", quantized, *PROMPT, "--top-p", 0.9)
    assert {"cuda", "cuda-graph", "graph-sampling", "dependent-launch"} <= set(result["kernels"])
    assert "slower" not in run.err
    assert len(result["samples"][0]["tokens"]) == 8
    token = run.replays[-1]
    assert run.replays[-7:] == [token] * 7
    assert "torch" not in token
    assert token.count("matmul:dependent") == 4 * 2


def test_drafts_are_checked_by_graphs(machine, quantized):
    run, result = qtool_on(machine, "generate", quantized, *PROMPT, "--speculate", "lookup")
    assert result["speculation"]["drafted_tokens"] > 0
    assert "cuda-graph" in result["kernels"] and "slower" not in run.err


def test_several_slots_are_served_from_a_thread_that_did_not_load_the_model(machine, quantized):
    """The server does so. Such a thread has no CUDA context until it asks for one."""
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.loading import open_model
from tests.helpers.pretend_gpu import host_arithmetic

model = open_model(Path(sys.argv[1]))
engine = Engine(model.load(64, slots=3), model.tokenizer)
requests = [Request([5 + index] * 4, max_new_tokens=4 + index) for index in range(3)]
thread = ThreadPoolExecutor(initializer=host_arithmetic.begin)
completions = thread.submit(engine.complete_all, requests).result()
print([len(completion.tokens) for completion in completions])
"""
    run = machine.run(machine.python, "-c", script, quantized)
    assert (run.out, run.refusals) == ("[4, 5, 6]\n", []), run.err[-4000:]


def test_experts_and_recurrent_blocks_decode_in_a_graph(machine, tmp_path):
    source = never_stopping(families.write(tmp_path / "float", "qwen3_5_moe_text", torch.bfloat16))
    quantized = api.quantize(source, {"linear:int4": {"groupsize": 32}}, tmp_path / "int4", max_kl=None).path
    run, result = qtool_on(machine, "generate", quantized, *PROMPT)
    assert "cuda-graph" in result["kernels"] and "slower" not in run.err
    assert {"route", "matmul_experts", "step"} <= {launch.partition(":")[0] for launch in run.replays[-1]}


def test_kernels_that_give_nothing_are_caught_and_plain_torch_answers(machine, floats):
    run, result = qtool_on(machine, "generate", floats, *PROMPT, "--dtype", "float32", PRETEND_GPU_JUDGED="1")
    assert "is wrong here" in run.err
    assert result["kernels"] == ["reference"]
    prompt = NativeModel(floats).tokenizer.encode(PROMPT[1])
    tokens = result["samples"][0]["tokens"]
    logits = tiny.transformers_logits(floats, [*prompt, *tokens[:-1]])
    assert logits[len(prompt) - 1 :].argmax(1).tolist() == tokens


def test_gptq_launches_its_kernel(machine, floats, tmp_path):
    run, _ = qtool_on(
        machine, "quantize", floats, "--quant", GPTQ, "--max-kl", "none", "-o", tmp_path / "out"
    )
    assert "round_in_turn" in run.launches and "slower" not in run.err


def test_gptq_without_its_kernel_loses_no_more_than_on_the_cpu(machine, floats, tmp_path):
    """The kernel fails its self-test here. What is left is torch's ops, which the host computes."""
    qtool_on(machine, "quantize", floats, "--quant", GPTQ, "-o", tmp_path / "gpu", PRETEND_GPU_JUDGED="1")
    api.quantize(floats, json.loads(GPTQ), tmp_path / "cpu", device="cpu")
    original = tiny.transformers_logits(floats)
    on_gpu, on_cpu = (tiny.kl(original, tiny.transformers_logits(tmp_path / name)) for name in ("gpu", "cpu"))
    assert on_gpu < 1.5 * on_cpu


def unresolved_in(library, machine):
    """Link it as the loader would, with only torch's libraries and the driver to be found."""
    variables = {"LD_LIBRARY_PATH": machine.library_path, "PATH": os.environ["PATH"]}
    done = subprocess.run(["ldd", "-r", library], env=variables, capture_output=True, text=True, check=True)
    lines = (done.stdout + done.stderr).splitlines()
    assert any("libtorch_cuda.so" in line for line in lines)
    return [line for line in lines if "undefined symbol" in line or "not found" in line]


@pytest.fixture(scope="module")
def library(machine, quantized, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "model.so"
    _, result = qtool_on(machine, "export", quantized, "-o", path, "--header", path.with_name("qtool.h"))
    # Fresh processes have then run it, through torch's loader and through its C interface.
    assert {"distance_same_kernels", "distance_c_interface"} <= result["verification"].keys(), result
    return path


def test_a_library_names_all_that_it_needs(machine, library):
    assert unresolved_in(library, machine) == []


def test_a_library_loads_and_replays_a_graph_for_each_token(machine, library):
    run, result = qtool_on(machine, "generate", library, *PROMPT)
    assert len(result["samples"][0]["tokens"]) == 8
    prompt, *tokens = run.replays
    assert tokens == [tokens[0]] * 7 and prompt != tokens[0]
    assert "matmul:dependent" in tokens[0]


def test_the_manuals_c_program_runs_the_library_without_python(machine, library, tmp_path):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/c-interface.md").read_text(), re.DOTALL)[1]
    (tmp_path / "main.c").write_text(source)
    command = ["cc", f"-I{library.parent}", tmp_path / "main.c", library, "-o", tmp_path / "main"]
    subprocess.run(command, check=True, env=os.environ | {"LD_LIBRARY_PATH": machine.library_path})
    run = machine.run(tmp_path / "main", LD_LIBRARY_PATH=machine.library_path)
    assert (run.code, run.refusals, len(run.replays)) == (0, [], 1), run.err
    assert run.out.startswith("The logit of token 0 is")


def test_the_c_interface_serves_any_thread_and_refuses_a_gpu_that_is_not_there(machine, library):
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tests.helpers.c_library import CError, Library

def in_a_new_thread(function, *arguments):
    return ThreadPoolExecutor().submit(function, *arguments).result()

library = Library(Path(sys.argv[1]))
with library.model() as model:
    in_a_new_thread(model.step, [1, 2, 3])
    logits = in_a_new_thread(model.step, [4, 5], 2)
    model.truncate(1)
    print(list(logits.shape), bool(logits.isfinite().all()), model.length)
try:
    library.model(gpu=5).__enter__()
except CError as error:
    print("Refused:", error)
"""
    run = machine.run(machine.python, "-c", script, library)
    assert (run.code, run.refusals) == (0, []), run.err[-4000:]
    assert run.out.startswith("[2, 512] True 1\nRefused:")


def test_a_package_loads_and_replays(machine, quantized, tmp_path):
    qtool_on(machine, "export", quantized, "-o", tmp_path / "model.pt2")
    run, _ = qtool_on(machine, "generate", tmp_path / "model.pt2", *PROMPT)
    assert len(run.replays) == 8
