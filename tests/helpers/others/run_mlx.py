"""run_mlx.py IDS JOBS: save mlx-lm's logits for each job's `folder`, as FOLDER.npy.

JOBS is a JSON list. If a job has a `source`, mlx-lm first converts that, with its other keys as options.
"""

import json
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

SINGLE_STEPS = 3


def logits_of(folder, ids):
    """The last ids go in one at a time, so that the cache is used too."""
    model, tokenizer = mlx_lm.load(folder)
    assert tokenizer.encode("The")
    model.set_dtype(mx.float32)
    cache = make_prompt_cache(model)
    calls = [ids[:-SINGLE_STEPS], *([each] for each in ids[-SINGLE_STEPS:])]
    return np.concatenate([np.array(model(mx.array([call]), cache=cache)[0]) for call in calls])


if __name__ == "__main__":
    mx.disable_compile()  # On a CPU, that would run a C++ compiler for each small function.
    for job in json.loads(sys.argv[2]):
        folder = job.pop("folder")
        print(folder, flush=True)
        if "source" in job:
            mlx_lm.convert(job.pop("source"), folder, **job)
        np.save(f"{folder}.npy", logits_of(folder, json.loads(sys.argv[1])))
