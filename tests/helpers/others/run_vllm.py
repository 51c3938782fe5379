"""run_vllm.py IDS FOLDER OUT: save the log-probabilities after each id."""

import json
import os
import sys

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    ids, folder = json.loads(sys.argv[1]), sys.argv[2]
    sizes = {"max_model_len": 128, "max_logprobs": 512, "kv_cache_memory_bytes": 1 << 26}
    engine = LLM(folder, dtype="bfloat16", enforce_eager=True, **sizes)
    (output,) = engine.generate(
        {"prompt_token_ids": [*ids, 5]}, SamplingParams(max_tokens=1, prompt_logprobs=512)
    )
    torch.save(
        torch.tensor([[row[i].logprob for i in range(512)] for row in output.prompt_logprobs[1:]]),
        sys.argv[3],
    )
