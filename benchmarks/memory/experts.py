"""GPTQ on one random block of Qwen3-30B-A3B's shape, beside a dense block of the same hidden size.

A dense block with as many weights would be 98,304 wide, and one Hessian of that width takes 36 GiB. So the
dense block is as wide as the eight active experts, and times are compared for each weight. That favours the
dense block, since a weight costs more to solve in a wider matrix.

Each step runs in a process of its own, so that its peak memory is its own. Linux only.
"""

import argparse
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

HIDDEN = 2048
EXPERT_WIDTH = 768
ACTIVE = 8
HEAD_SIZE = 128
HEADS = 32
KEY_VALUE_HEADS = 4
VOCABULARY = 512
LENGTH = 512


def linear_shapes(experts: int) -> dict[str, tuple[int, int]]:
    """The linears of a block, which is dense if it has no experts."""
    shapes = {
        "self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.k_proj": (KEY_VALUE_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.v_proj": (KEY_VALUE_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE),
    }
    width = EXPERT_WIDTH if experts else ACTIVE * EXPERT_WIDTH
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        shapes[f"{mlp}.gate_proj"] = (width, HIDDEN)
        shapes[f"{mlp}.up_proj"] = (width, HIDDEN)
        shapes[f"{mlp}.down_proj"] = (HIDDEN, width)
    return shapes


def write(folder: Path, experts: int) -> None:
    import models
    import torch
    from safetensors.torch import save_file

    block: dict[str, tuple[int, ...]] = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_norm": (HEAD_SIZE,),
        "self_attn.k_norm": (HEAD_SIZE,),
        **linear_shapes(experts),
    }
    config = {
        "model_type": "qwen3_moe" if experts else "qwen3",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": ACTIVE * EXPERT_WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_VALUE_HEADS,
        "head_dim": HEAD_SIZE,
        "eos_token_id": 257,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }
    if experts:
        block["mlp.gate"] = (experts, HIDDEN)
        config |= {
            "num_experts": experts,
            "num_experts_per_tok": ACTIVE,
            "moe_intermediate_size": EXPERT_WIDTH,
        }
    shapes = {f"model.layers.0.{module}": shape for module, shape in block.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{module}.weight": models.random_tensor(shape) for module, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    models.write_tokenizer(folder, VOCABULARY)
    (folder / "config.json").write_text(json.dumps(config))


def quantize(folder: Path, sequences: int, threads: int) -> dict[str, float]:
    """Return the CPU seconds of the solves and of the whole process, and its peak memory."""
    from qtool import api
    from qtool.quantize.solver import Solver

    solve_batch = Solver.solve_batch
    solving = []

    def timed(*arguments: Any) -> None:
        started = time.process_time()
        solve_batch(*arguments)
        solving.append(time.process_time() - started)

    Solver.solve_batch = timed
    options = {"groupsize": 128, "calibration_limit": sequences, "calibration_seq_length": LENGTH}
    api.quantize(
        folder, {"linear:int4-gptq": options}, f"{folder}-int4", device="cpu", threads=threads, force=True
    )
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"solve": sum(solving), "all": time.process_time(), "peak": peak}


def apart(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--sequences", type=int, default=8, help=f"calibration sequences of {LENGTH} tokens")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("build/memory"), help="needs 2 GB")
    given = parser.parse_args()
    if given.experts < ACTIVE:
        parser.error(f"--experts must be at least {ACTIVE}")
    print("| Block | Million weights | Solve, CPU s | For a million weights | All, CPU s | Peak MiB |")
    print("|---" * 6 + "|")
    for name, experts in {"dense": 0, f"{given.experts} experts": given.experts}.items():
        folder = given.work / name.replace(" ", "-")
        if not (folder / "config.json").exists():
            apart(write, folder, experts)
        cost = apart(quantize, folder, given.sequences, given.threads)
        millions = sum(rows * width for rows, width in linear_shapes(experts).values()) / 1e6
        cells = [
            name,
            f"{millions:.0f}",
            f"{cost['solve']:.0f}",
            f"{cost['solve'] / millions:.2f}",
            f"{cost['all']:.0f}",
            f"{cost['peak'] / 2**20:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
