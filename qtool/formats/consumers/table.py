"""What each consumer can run on an NVIDIA GPU, as its source says.

The sources are those of vLLM 0.36, SGLang 1.0, TGI 3.3 and TensorRT-LLM's PyTorch back end. A test compares
vLLM's rows with its own scheme chooser, and another compares docs/servers.md with this table.
"""

from qtool.formats.consumers.support import Consumer, ServerKernel, Support
from qtool.spec.grids import FP8_BLOCK, MXFP4, NVFP4

_EVERY_SCHEME = Support()
_WITH_OR_WITHOUT_ZEROS = (True, False)
_MARLIN_GROUPS = (None, 32, 64, 128)
_MARLIN_TILES = ((64, 128), (128, 64))
_FP8 = ServerKernel(bits=(8,), type="fp", activations=(None, "fp8", "fp8-static"))
_MODELOPT_FP8 = ServerKernel(bits=(8,), type="fp", activations=("fp8", "fp8-static"))
_W8A8 = ServerKernel(bits=(8,), activations=("int8", "int8-asym"))
# Before Blackwell, vLLM and SGLang multiply FP4 weights by float activations, whatever the config says.
_NVFP4 = ServerKernel.on(NVFP4, None, "nvfp4")
_FP8_BLOCK = ServerKernel.on(FP8_BLOCK, "fp8-group")
_FP8_BLOCK_EXPERTS = ServerKernel.on(FP8_BLOCK, "fp8-group", tiles=((128, 128),))
_FP4_EXPERT_TILES = ((1, 64),)  # Marlin pads an expert's inner width, and not its input's.

# What Marlin does not take, vLLM gives to Humming, whose limits it does not check. So only the usual group
# sizes are listed.
_HUMMING_GROUPS = (None, 16, 32, 64, 128, 256)
# Its Triton kernel takes experts in groups of any size. Only Marlin takes them with one scale for each row.
_VLLM_EXPERTS = Support(
    kernels=[
        ServerKernel(bits=(4,), groups=(16, 32, 64, 128, 256), symmetric=_WITH_OR_WITHOUT_ZEROS),
        ServerKernel(bits=(8,), groups=(16, 32, 64, 128, 256)),
        ServerKernel(bits=(4,), symmetric=_WITH_OR_WITHOUT_ZEROS, tiles=((1, 128),)),
        ServerKernel(bits=(8,), tiles=((1, 128),)),
        ServerKernel(bits=(8,), type="fp", activations=("fp8",)),
        ServerKernel(bits=(8,), activations=("int8",)),
        ServerKernel.on(NVFP4, None, "nvfp4", tiles=_FP4_EXPERT_TILES),
        ServerKernel.on(MXFP4, None, "mxfp4", tiles=_FP4_EXPERT_TILES),
        _FP8_BLOCK_EXPERTS,
    ]
)
_VLLM_MXFP4_CAVEAT = (
    "On Blackwell, vLLM rounds the activations of MXFP4 weights too, and so loses more than qtool measures."
)
_VLLM = Consumer(
    name="vllm",
    title="vLLM",
    formats={
        "compressed-tensors": Support(
            kernels=[
                ServerKernel(
                    bits=(2, 3, 4, 5, 6, 8), groups=_HUMMING_GROUPS, symmetric=_WITH_OR_WITHOUT_ZEROS
                ),
                _FP8,
                _W8A8,
                ServerKernel(
                    bits=(2, 3, 4, 5, 6),
                    groups=_HUMMING_GROUPS,
                    symmetric=_WITH_OR_WITHOUT_ZEROS,
                    activations=("int8",),
                ),
                ServerKernel(bits=(8,), groups=_HUMMING_GROUPS, symmetric=(False,), activations=("int8",)),
                ServerKernel(
                    bits=(4,),
                    groups=(128,),
                    activations=("fp8",),
                    tiles=((128, 128),),
                    float16=False,
                    hardware="Hopper",
                ),
                _NVFP4,
                ServerKernel.on(MXFP4, "mxfp4"),
                ServerKernel.on(MXFP4, None, caveat=_VLLM_MXFP4_CAVEAT),
                ServerKernel.on(FP8_BLOCK, None, "fp8-group"),
            ],
            mixes="fused",
            experts=_VLLM_EXPERTS,
        ),
        "gptq": Support([ServerKernel(bits=(4, 8), groups=_MARLIN_GROUPS)], mixes="none"),
        "awq": Support(
            [ServerKernel(bits=(4,), groups=_MARLIN_GROUPS, symmetric=_WITH_OR_WITHOUT_ZEROS)], mixes="none"
        ),
        "modelopt": Support([_MODELOPT_FP8, _NVFP4, _FP8_BLOCK], mixes="none"),
        "hf": _EVERY_SCHEME,
    },
    rank_flag="--tensor-parallel-size",
    always_tied=("gemma2",),
    float_head_of=("bloom", "falcon_h1", "gpt_oss", "mamba2", "opt", "qwen3_next", "zamba2"),
    # Its loader for gpt_oss passes over separate experts without an error.
    splits_experts_of=(
        "granitemoe",
        "granitemoeshared",
        "granitemoehybrid",
        "gemma4",
        "gemma4_text",
        "qwen3_vl_moe",
    ),
)

# SGLang ignores the activations of packed integers and of MXFP4, and rounds all int8 activations
# symmetrically.
_SGLANG_TILES = ((1, 128), (128, 64))
_SGLANG_EXPERTS = Support(
    kernels=[
        ServerKernel(bits=(4, 8), groups=_MARLIN_GROUPS, tiles=((64, 128),)),
        ServerKernel(bits=(8,), type="fp", activations=("fp8",)),
        ServerKernel.on(NVFP4, None, "nvfp4", tiles=_FP4_EXPERT_TILES),
        ServerKernel.on(MXFP4, None, tiles=_FP4_EXPERT_TILES),
        _FP8_BLOCK_EXPERTS,
    ]
)
_SGLANG = Consumer(
    name="sglang",
    title="SGLang",
    formats={
        "compressed-tensors": Support(
            kernels=[
                ServerKernel(
                    bits=(4,), groups=_MARLIN_GROUPS, symmetric=_WITH_OR_WITHOUT_ZEROS, tiles=_SGLANG_TILES
                ),
                ServerKernel(bits=(8,), groups=_MARLIN_GROUPS, tiles=_SGLANG_TILES),
                _FP8,
                ServerKernel(bits=(8,), activations=("int8",)),
                _NVFP4,
                ServerKernel.on(MXFP4, None),
                _FP8_BLOCK,
            ],
            mixes="fused",
            experts=_SGLANG_EXPERTS,
        ),
        "gptq": Support(
            kernels=[ServerKernel(bits=(4, 8), groups=_MARLIN_GROUPS, ordered=True, tiles=((64, 128),))],
            mixes="none",
        ),
        "awq": Support(
            [ServerKernel(bits=(4,), groups=_MARLIN_GROUPS, symmetric=_WITH_OR_WITHOUT_ZEROS)], mixes="none"
        ),
        "modelopt": Support(
            [ServerKernel(bits=(8,), type="fp", activations=("fp8-static",)), _NVFP4], mixes="none"
        ),
        "hf": _EVERY_SCHEME,
    },
    rank_flag="--tp-size",
    always_tied=("gemma2", "gemma3_text"),
)

# transformers turns experts into floats as it loads them, all by one scheme. It reads no zero points there,
# and integers only if they are packed. It does not round their activations. It fails on block FP8, and
# leaves out NVFP4's global scales without an error.
_TRANSFORMERS_EXPERTS = Support(
    kernels=[ServerKernel(bits=(2, 3, 4, 5, 6, 8), groups=None), _FP8, ServerKernel.on(MXFP4, None, "mxfp4")],
    mixes="none",
)
_TRANSFORMERS = Consumer(
    name="transformers",
    title="transformers",
    formats={
        "compressed-tensors": Support(experts=_TRANSFORMERS_EXPERTS),
        "gptq": _EVERY_SCHEME,
        "awq": _EVERY_SCHEME,
        "hf": _EVERY_SCHEME,
    },
    converts_experts=True,
)

# TGI adds one to every zero point of the GPTQ format, whatever its version, so only symmetric ones are right.
_TGI = Consumer(
    name="tgi",
    title="TGI",
    formats={
        "compressed-tensors": Support(
            kernels=[ServerKernel(bits=(4, 8), groups=_MARLIN_GROUPS, tiles=_MARLIN_TILES), _FP8, _W8A8],
            mixes="none",
            quantized_head=False,
        ),
        "gptq": Support(
            kernels=[ServerKernel(bits=(4, 8), groups=_MARLIN_GROUPS, ordered=True, tiles=_MARLIN_TILES)],
            mixes="none",
            always_float16=True,
        ),
        "awq": Support(
            kernels=[
                ServerKernel(
                    bits=(4,), groups=_MARLIN_GROUPS, symmetric=_WITH_OR_WITHOUT_ZEROS, tiles=_MARLIN_TILES
                )
            ],
            mixes="none",
            always_float16=True,
        ),
        "hf": _EVERY_SCHEME,
    },
    rank_flag="--num-shard",
    bfloat16_option=("--dtype", "bfloat16"),
    unknown_families=("smollm3", "ministral"),  # They came after its transformers, which is 4.51.
)

_TENSORRT_LLM = Consumer(
    name="tensorrt-llm",
    title="TensorRT-LLM",
    formats={
        "modelopt": Support(
            kernels=[
                _MODELOPT_FP8,
                ServerKernel(bits=(4,), groups=(64, 128), activations=(None, "fp8-static")),
                ServerKernel(bits=(8,)),
                ServerKernel.on(NVFP4, "nvfp4", tiles=((32, 32),), hardware="Blackwell"),
                ServerKernel.on(FP8_BLOCK, "fp8-group", float16=False, hardware="Hopper or Blackwell"),
            ],
            mixes="none",
        ),
        "hf": _EVERY_SCHEME,
    },
    rank_flag="--tp_size",
)

CONSUMERS = {
    consumer.name: consumer
    for consumer in (
        _VLLM,
        _SGLANG,
        _TRANSFORMERS,
        _TGI,
        _TENSORRT_LLM,
        Consumer("llama.cpp", "llama.cpp", {"gguf": _EVERY_SCHEME}),
        Consumer("ollama", "Ollama", {"gguf": _EVERY_SCHEME}),
        Consumer("mlx", "mlx-lm", {"mlx": _EVERY_SCHEME}, always_tied=("gemma2", "lfm2")),
        Consumer("executorch", "ExecuTorch", {"pte": _EVERY_SCHEME}),
    )
}
NAMES = tuple(CONSUMERS)

UNSERVED_GRIDS = {"modelopt": (MXFP4,)}
"""The grids that a format's own tool writes, and that none of its consumers runs."""

_DEFAULT_READERS = {
    "compressed-tensors": "vllm",
    "gptq": "vllm",
    "awq": "vllm",
    "modelopt": "tensorrt-llm",
    "hf": "transformers",
    "gguf": "llama.cpp",
    "mlx": "mlx",
    "pte": "executorch",
}


def readers_of(format: str) -> list[Consumer]:
    """Return the consumers of a format, with its default one first. Only qtool runs a .so or a .pt2."""
    readers = [consumer for consumer in CONSUMERS.values() if format in consumer.formats]
    return sorted(readers, key=lambda consumer: consumer.name != _DEFAULT_READERS[format])
