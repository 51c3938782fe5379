"""Times transformers' `generate` on a random bf16 model, with its default settings, which compile nothing.

    python transformers_peer.py CONFIG_JSON DEVICE PROMPT_TOKENS NEW_TOKENS

It is a script that imports no qtool, since transformers here may need older packages than qtool does.
"""

import json
import sys
import time
from statistics import median

import torch
import transformers

_REPEATS = 2


def main(config: str, device: str, prompt_tokens: str, new_tokens: str) -> None:
    settings = transformers.AutoConfig.for_model(**json.loads(config))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    prompt = torch.randint(settings.vocab_size, (1, int(prompt_tokens)), device=device)

    def seconds(count: int) -> float:
        started = time.perf_counter()
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits).cpu()
        return time.perf_counter() - started

    seconds(int(new_tokens))  # Its attention may prepare itself anew for each length.
    first = median(seconds(1) for _ in range(_REPEATS))
    whole = median(seconds(int(new_tokens)) for _ in range(_REPEATS))
    row = {
        "version": transformers.__version__,
        "decode tokens/s": (int(new_tokens) - 1) / (whole - first),
        "prefill tokens/s": int(prompt_tokens) / first,
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
