"""Compiles the GPU kernels at Llama-3-8B's sizes, and prints what is in the machine code.

    python -m tests.helpers.compile_gpu CAPABILITY [all]

It is a script because Triton cannot both interpret and compile in one process. Without `all`, each tile
is compiled for one scheme, which differs between capabilities.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton as compiler

from qtool.kernels.gpu import layout, ops, optimizations, tile_sizes, triton_kernel
from qtool.kernels.gpu.launch import recording, without_source_paths
from qtool.quantize.methods import loops
from qtool.spec import Scheme
from tests.helpers import cuda_variants, decoder_launches, gpu_launches
from tests.helpers.compile_gptq import GRIDS_TO_TRY
from tests.helpers.matrices import random_weight

CAPABILITIES = [80, 86, 89, 90, 100, 120]
TURNS = 4  # Each turn has every kernel, and together they have every case. Later generations repeat them.
DTYPES = [torch.bfloat16, torch.float16]
INT4 = [Scheme(bits=4, groupsize=128), Scheme(bits=4, groupsize=32, symmetric=False)]
WEIGHT_ONLY = [
    *INT4,
    Scheme(bits=2, groupsize=64, symmetric=False),
    Scheme(bits=3, groupsize=128),
    Scheme(bits=8, groupsize=32),
    Scheme(bits=8, groupsize=None, type="fp"),
    None,
]
BYTES = [
    Scheme(bits=8, groupsize=None, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
]
OTHER_GRIDS = [
    Scheme.on("q5_k"),
    Scheme.on("nvfp4", "nvfp4"),
    Scheme.on("fp8_block", "fp8-group"),
    Scheme.on("mxfp4", "mxfp4"),
    *map(Scheme.on, ("iq4_nl", "iq4_xs", "q2_k", "q3_k", "q4_k", "q6_k", "fp8_block")),
    Scheme(bits=6, groupsize=64, type="affine"),
]
ROWS, COLUMNS = 256, 4096


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype)


def packed(kernel, scheme, dtype):
    if scheme is None:
        return kernel.pack(empty(ROWS, COLUMNS, dtype=dtype))
    return kernel.pack(random_weight(scheme, ROWS, COLUMNS, dtype))


def products(turn, everything):
    def some(choices, offset):
        return choices if everything else [choices[(3 * turn + offset) % len(choices)]]

    for regime, tokens in enumerate(triton_kernel.REGIMES):
        dtype = DTYPES[(turn + regime) % 2]
        x, residual = empty(tokens, COLUMNS, dtype=dtype), empty(tokens, ROWS, dtype=dtype)
        for place in range(sum(tile.tokens == tokens for tile in tile_sizes.TILES)):
            suiting = [s for s in WEIGHT_ONLY if tokens < 128 or not s or s.bits > 3]
            schemes = some(suiting, 2 * regime + place)
            for scheme in schemes + BYTES * (
                tokens > 1 and (everything or (place, regime) == (0, 1 + turn % 3))
            ):
                w = packed(triton_kernel, scheme, dtype)
                for tile in tile_sizes.tiles_for(tokens, w, dtype)[place : place + 1]:
                    triton_kernel.matmul_with_tile(x, w, tile, bias=residual[0], residual=residual)
    for scheme in some(
        [
            Scheme(bits=4, groupsize=8, symmetric=False, activations="int8-asym"),
            BYTES[1].model_copy(update={"groupsize": 32}),
        ],
        0,
    ):
        for tokens in some([1, 16], turn // 2):
            triton_kernel.matmul(
                empty(tokens, COLUMNS, dtype=dtype), packed(triton_kernel, scheme, dtype), None, None
            )
    with optimizations.disabled("fused-merge", "whole-depth"):  # This leaves the sum to `add_splits`.
        w = packed(triton_kernel, INT4[0], dtype)
        triton_kernel.matmul(empty(16, COLUMNS, dtype=dtype), w, None, None)
    triton_kernel.read_rows(empty(1, 2, dtype=torch.int64), packed(triton_kernel, INT4[1], dtype), dtype)


def other_grids(turn, everything):
    """The last turn, which `make test` runs, has two products. The others share out all the default tiles."""
    dtype = DTYPES[turn % 2]
    cases = [(scheme, tokens) for scheme in OTHER_GRIDS for tokens in triton_kernel.REGIMES]
    if not everything:
        cases = cases[turn::3] if turn < 3 else [(OTHER_GRIDS[0], 1), (OTHER_GRIDS[1], 16)]
    for scheme, tokens in cases:
        x = empty(tokens, COLUMNS, dtype=dtype)
        triton_kernel.matmul(x, packed(triton_kernel, scheme, dtype), None, None)
    if everything or turn < 3:
        gpu_launches.experts(packed(triton_kernel, OTHER_GRIDS[turn], dtype), dtype, (1, 128))


def between(turn, everything):
    dtype = DTYPES[turn % 2]
    x = empty(2, 4096, dtype=dtype)
    ops.join([ops.gated_activation(ops.rms_norm(x, x[0], 1e-5), "swiglu")])
    ops.add(x, ops.rescale(ops.reorder(x, empty(4096, dtype=torch.int32)), 2.0, 30.0))
    if everything or turn == 2:
        ops.gated_activation(x, "geglu")
    for dim, fp8 in [(128, False), (128, True), (64, False), (256, False)][:: 1 if everything else 4] + [
        (128, True)
    ] * (turn == 1):
        cache, norm = ops.new_cache(8, 2048, dim, dtype, x.device, fp8), x[0, :dim] if fp8 else None
        for tokens in (1, 64):
            given = (
                empty(tokens, 48 * dim, dtype=dtype),
                torch.arange(tokens),
                empty(2048, dim, dtype=torch.float32),
            )
            ops.attention(
                *given, cache, norm, norm, 32, 8, 512 * fp8, 1e-5, torch.ones(2) if fp8 else None, 50.0 * fp8
            )
    for dim in (128, 64, 256) if everything else [(128, 64)[turn % 2]]:
        attention_with_biases(dim, dtype)
    attention_of_three_sequences((3, 64)[turn % 2], dtype)


def attention_with_biases(dim, dtype):
    cache = ops.new_cache(8, 2048, dim, dtype, torch.device("cpu"))
    rope = empty(2048, dim, dtype=torch.float32)
    bias = empty(48 * dim, dtype=torch.float32)
    for tokens in (1, 64):
        qkv = empty(tokens, 48 * dim, dtype=dtype)
        ops.attention(qkv, torch.arange(tokens), rope, cache, None, None, 32, 8, 0, 1e-5, bias=bias)


def attention_of_three_sequences(tokens, dtype):
    ops.attention(
        empty(tokens, 48 * 128, dtype=dtype),
        torch.arange(tokens),
        rope=empty(2048, 128, dtype=torch.float32),
        cache=empty(3, 2, 8, 2048, 128, dtype=dtype),
        q_norm=None,
        k_norm=None,
        heads=32,
        kv_heads=8,
        window=0,
        eps=1e-5,
        sequence_starts=empty(4, dtype=torch.int64),
        slots=empty(3, dtype=torch.int64),
    )


def other_mixers(turn, everything):
    """The last turn, which `make test` runs, has each kernel once. Together, the turns have every case."""
    dtype = DTYPES[turn % 2]
    schemes = [[INT4[0]], [BYTES[1], WEIGHT_ONLY[4]], [None], [INT4[1]]]
    for scheme in [*WEIGHT_ONLY, *BYTES] if everything else schemes[turn]:
        token_counts = (1, 256) if turn == 3 and not everything else (1, 8, 128, 256)
        gpu_launches.experts(packed(triton_kernel, scheme, dtype), dtype, token_counts)
    gpu_launches.around_experts(dtype)
    gpu_launches.recurrent(turn, dtype)
    if turn == 3 and not everything:
        gpu_launches.attention("olmo3, growing", 1, dtype)
        return
    for model in gpu_launches.ATTENTIONS:
        for tokens in (1, 64) if everything else [(1, 64)[turn % 2]]:
            gpu_launches.attention(model, tokens, dtype)


def gptq_loops(capability):
    """test_gptq_kernels.py has more grids, for fewer generations."""
    grid = GRIDS_TO_TRY[("int4-g32", "q4_k")[capability > 100]]
    loops._test_results(loops.KERNELS, grid, torch.device("cpu"))


def facts(launch, capability):
    binary, tool = launch.compile(capability), Path(compiler.__file__).parent / "backends/nvidia/bin"
    tool /= "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.image)
        usage, code = (
            subprocess.check_output([tool, flag, "-fun", binary.name, file.name], text=True)
            for flag in ("-res-usage", "-sass")
        )
    numbers = dict(re.findall(r"([A-Z]+):(\d+)", usage[usage.index(binary.name) :].split("\n")[1]))
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([A-Z][\w.]*).*?;", code)
    # From sm_90 on, cuobjdump also counts the 1 KiB that the driver keeps for itself.
    static_shared = max(int(numbers["SHARED"]) - 1024 * (capability >= 90), 0)
    return {
        "kernel": launch.kernel,
        "constants": {
            name: value._asdict() if isinstance(value, tuple) else value
            for name, value in launch.constants.items()
        },
        "dependent": launch.dependent,
        "names_our_folder": bytes(Path(ops.__file__).parent) in binary.image,
        "registers": int(numbers["REG"]),
        "stack": int(numbers["STACK"]),
        "shared": static_shared + binary.shared_bytes,
        "instructions": sorted(set(names)),
    }


def compile_as_a_launch_would(launch, capability):
    """Triton's own way from arguments to code, which needs only a driver that names a GPU."""
    target = compiler.backends.compiler.GPUTarget("cuda", capability, 32)
    names = {"device": lambda: 0, "stream": lambda device: 0, "target": lambda: target}
    compiler.runtime.driver.set_active(SimpleNamespace(**{f"get_current_{n}": f for n, f in names.items()}))
    options = {"grid": launch.grid, **launch.triton_keywords(nvidia=True)}
    return launch.triton_function().warmup(*launch.arguments, **options)


def parameters(ptx):
    """The bits of each."""
    return [
        int(bits)
        for bits in re.findall(r"\.param \.[a-z](\d+) ", ptx[ptx.index(".entry") :].partition(")")[0])
    ]


def check_calling_convention(launch, capability):
    sizes = [32 if isinstance(each, int | float) else 64 for each in launch.binary_arguments()]
    ours = launch.compile_triton("cuda", capability, 32)
    assert parameters(ours.asm["ptx"]) == sizes, launch.kernel
    assert compile_as_a_launch_would(launch, capability).asm["cubin"] == ours.asm["cubin"], launch.kernel


def without_ptx(launch):
    if "LAYOUT" not in launch.constants:
        return launch
    return replace(
        launch, constants=launch.constants | {"LAYOUT": launch.constants["LAYOUT"]._replace(ptx=False)}
    )


def launches_for(capability, everything):
    turn = CAPABILITIES.index(capability) % TURNS
    triton_kernel.has_fp8 = lambda device: capability >= 89
    layout.has_ptx = lambda device: True
    tile_sizes.has_tensor_memory = lambda device: capability == 100
    with recording() as launches:
        products(turn, everything)
        other_grids(turn, everything)
        between(turn, everything)
        other_mixers(turn, everything)
        cuda_variants.launch_variants(capability, everything)
        gptq_loops(capability)
    launches += decoder_launches.of_llama(capability, longer_steps=everything or capability >= 90)
    switched_off = optimizations.NAMES if everything or turn == 1 else ["fused-merge"]
    launches += decoder_launches.of_llama(capability, switched_off)
    return launches


def main(capability, everything=None):
    capability = int(capability)
    turn = CAPABILITIES.index(capability)
    launches = launches_for(capability, everything == "all")
    for launch in {launch.compilation_key(): launch for launch in launches}.values():
        print(json.dumps(facts(launch, capability)), flush=True)
    if turn == 0:
        for launch in {launch.kernel: launch for launch in launches if launch.is_triton}.values():
            check_calling_convention(launch, capability)
    elif turn < TURNS:  # each of the other turns compiles a third of the kernels for AMD
        portable = {launch.kernel: launch for launch in launches if not launch.constants.get("HAS_FP8")}
        for name in sorted(name for name in portable if not name.startswith("cuda."))[turn - 1 :: 3]:
            assert without_ptx(portable[name]).compile_triton("hip", "gfx942", 64).asm["hsaco"]


if __name__ == "__main__":
    with without_source_paths():
        main(*sys.argv[1:])
