"""Compiles the Triton kernels of a short step at real models' sizes, and prints what is in the code.

    python -m tests.helpers.compile_fused CAPABILITY [all]

It is a script because Triton cannot both interpret and compile in one process. Without `all`, it compiles
the cases that come nearest to a spill or a race. With it, every kernel that can begin early is among them.
"""

import json
import re
import sys

import torch

from qtool.kernels.gpu import (
    attention_ops,
    launch,
    layout,
    ops,
    optimizations,
    sampling_ops,
    tile_sizes,
    triton_kernel,
)
from qtool.kernels.interface import AttentionExtras, InputNorm, Routing
from qtool.kernels.packed import PackedExperts
from qtool.spec import Scheme
from tests.helpers import compile_gpu, gpu_launches
from tests.helpers.gpu_launches import floats, sequences

CAPACITY = 4096
MULTIPROCESSORS = 132
ATTENTIONS = {
    "gemma4": {
        "heads": 8,
        "kv_heads": 1,
        "dim": 512,
        "norms": True,
        "extras": AttentionExtras(value_norm=True),
    },
    "llama": {},
    "qwen2": {"heads": 28, "kv_heads": 4, "bias": True},
    "qwen3, in FP8": {"norms": True, "fp8": True},
    "qwen3_5, in FP8": {
        "heads": 16,
        "kv_heads": 2,
        "dim": 256,
        "norms": True,
        "fp8": True,
        "extras": AttentionExtras(gated=True),
    },
    "gemma2": {"heads": 16, "dim": 256, "window": 2048, "softcap": 50.0},
    "gemma4, borrowing": {"heads": 8, "kv_heads": 1, "dim": 256, "extras": AttentionExtras(borrows=True)},
    "gpt_oss": {
        "heads": 64,
        "dim": 64,
        "window": 128,
        "bias": True,
        "extras": AttentionExtras(sinks=floats(64)),
    },
    "olmo3": {
        "kv_heads": 32,
        "norms": True,
        "extras": AttentionExtras(wide_norms=True, query_growth=(0.1, 64)),
    },
    "phi3": {"kv_heads": 32, "dim": 96, "window": 2047},
}
SCHEMES = [
    Scheme.on("q4_k"),
    Scheme(bits=8, groupsize=None),
    Scheme(bits=2, groupsize=64, symmetric=False),
    None,
]
_MEMORY_ACCESS = re.compile(r"\b(ld|st|atom|red|cp)\.(?!param|shared)|\b(bra|ret|exit)\b")


def attention(dtype, *, heads=32, kv_heads=8, dim=128, norms=False, fp8=False, bias=False, **settings):
    extras = settings.get("extras", AttentionExtras())
    width = dim * (heads * (1 + extras.gated) + (0 if extras.borrows else 2 * kv_heads))
    norm = floats(heads * dim, dtype=dtype) if norms else None
    ops.attention(
        floats(2, width, dtype=dtype),
        torch.arange(2),
        rope=floats(CAPACITY, dim),
        cache=floats(2, 2, kv_heads, CAPACITY, dim, dtype=torch.uint8 if fp8 else dtype),
        q_norm=norm,
        k_norm=norm,
        heads=heads,
        kv_heads=kv_heads,
        eps=1e-6,
        kv_scales=floats(2) if fp8 else None,
        bias=floats(width) if bias else None,
        arrivals=launch.new_arrivals(torch.device("cpu")),
        **{"window": 0} | settings | sequences(2),
    )


def products(scheme, dtype, token_counts):
    w = compile_gpu.packed(triton_kernel, scheme, dtype)
    for tokens in token_counts:
        norm = (
            InputNorm(floats(w.columns, dtype=dtype), 1e-5) if triton_kernel.fuses_norm(w, tokens) else None
        )
        triton_kernel.matmul(floats(tokens, w.columns, dtype=dtype), w, None, None, norm=norm, gate="geglu")


def experts(scheme, dtype):
    w = PackedExperts([compile_gpu.packed(triton_kernel, scheme, dtype)] * 4, 4)
    for tokens in (1, 256):
        routes = ops.route(floats(tokens, 4, dtype=dtype), Routing(top_k=2), None)
        triton_kernel.matmul_experts(floats(tokens, w.columns, dtype=dtype), w, None, routes, gate="swiglu")


def each_other_kernel(dtype):
    x = floats(2, 4096, dtype=dtype)
    ops.join([ops.gated_activation(ops.rms_norm(x, x[0], 1e-5), "swiglu")])
    ops.add(x, x)
    triton_kernel.read_rows(torch.arange(2), compile_gpu.packed(triton_kernel, SCHEMES[0], dtype), dtype)
    triton_kernel.matmul(x, compile_gpu.packed(triton_kernel, Scheme.on("mxfp4", "mxfp4"), dtype), None, None)
    with optimizations.disabled("fused-rope", "fused-merge"):
        attention(dtype)
    gpu_launches.around_experts(dtype)
    gpu_launches.recurrent(0, dtype)
    histogram = sampling_ops.new_histogram(2, dtype, x.device)
    draws = torch.arange(2 * sampling_ops.DRAW_FIELDS)
    sampling_ops.draw_tokens(x, draws, histogram=histogram, next_ids=torch.arange(2))


def record(everything):
    if not everything:
        attention(torch.bfloat16, **ATTENTIONS["gemma4"])
        products(SCHEMES[0], torch.float16, (1,))
        products(None, torch.bfloat16, (16,))
        return
    for index, settings in enumerate(ATTENTIONS.values()):
        attention(compile_gpu.DTYPES[index % 2], **settings)
    attention(torch.float32)
    for index, scheme in enumerate(SCHEMES):
        products(scheme, compile_gpu.DTYPES[1 - index % 2], (1, 16))
    products(compile_gpu.BYTES[0], torch.bfloat16, (16,))
    products(SCHEMES[0], torch.bfloat16, (64,))
    with launch.undivided():
        products(SCHEMES[0], torch.bfloat16, (16, 128))
    experts(SCHEMES[0], torch.bfloat16)
    each_other_kernel(torch.bfloat16)


def waits_first(ptx):
    """Say whether every thread waits before it touches global memory, branches or ends."""
    body = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    before, wait, _ = body.partition("griddepcontrol.wait;")
    return bool(wait) and not _MEMORY_ACCESS.search(before) and "@" not in before.rpartition(";")[2]


def overlaps_register_operands(ptx):
    """Say whether a wgmma that reads registers may still be running when later code writes them."""
    reads_registers = re.search(r"wgmma\.mma_async[^;]*\}, \{", ptx)
    return bool(reads_registers and re.search(r"wgmma\.wait_group\.sync\.aligned [1-9]", ptx))


def ordering_of(ptx):
    """Return the barriers, atomics and accesses past the L1 cache, in order and without repeats."""
    kinds = {"bar.sync": "barrier", "st.global": "store", "ld.global.cg": "load from L2"}
    steps = [
        kinds.get(name, name) for name in re.findall(r"bar\.sync|st\.global|ld\.global\.cg|atom\.[\w.]+", ptx)
    ]
    return [step for step, previous in zip(steps, [None, *steps], strict=False) if step != previous]


def main(capability, everything=None):
    capability = int(capability)
    layout.has_ptx = lambda device: True
    launch.starts_early = lambda device: capability >= 90
    tile_sizes.has_tensor_memory = lambda device: capability == 100
    for module in (attention_ops, tile_sizes):
        module.multiprocessors_to_fill = lambda device: (
            MULTIPROCESSORS * bool(launch.multiprocessors_to_fill(device))
        )
    with launch.recording() as launches:
        record(everything == "all")
    for each in {each.compilation_key(): each for each in launches}.values():
        ptx = each.compile_triton("cuda", capability, launch.WARP_SIZE).asm["ptx"]
        more = {
            "waits_first": waits_first(ptx),
            "overlaps_register_operands": overlaps_register_operands(ptx),
            "ordering": ordering_of(ptx),
        }
        print(json.dumps(compile_gpu.facts(each, capability) | more), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
