"""run_vllm.py IDS FOLDER OUT [FOLDER OUT ...]: save each folder's log-probabilities after each id."""

import json
import multiprocessing
import os
import sys

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Even an eager engine would compile its sampler.

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum

# The build for the CPU has no kernel for NVFP4, so it is given vLLM's own emulation.
linear._POSSIBLE_NVFP4_KERNELS.setdefault(PlatformEnum.CPU, [linear.EmulationNvFp4LinearKernel])


def save_log_probabilities(ids, folder, out):
    sizes = {"max_model_len": 128, "max_logprobs": 512, "kv_cache_memory_bytes": 1 << 26}
    engine = LLM(folder, dtype="bfloat16", enforce_eager=True, **sizes)
    (output,) = engine.generate(
        {"prompt_token_ids": [*ids, 5]}, SamplingParams(max_tokens=1, prompt_logprobs=512)
    )
    rows = [[row[token].logprob for token in range(512)] for row in output.prompt_logprobs[1:]]
    torch.save(torch.tensor(rows), out)


if __name__ == "__main__":
    failures = 0
    for folder, out in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        # A process holds one engine. Forking spares each the time that importing vLLM takes.
        process = multiprocessing.get_context("fork").Process(
            target=save_log_probabilities, args=(json.loads(sys.argv[1]), folder, out)
        )
        process.start()
        process.join()
        failures += process.exitcode != 0
    sys.exit(failures)
