"""The step that times transformers on the model that the step `decode` runs, in bf16."""

import importlib.util
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import decoding
import packages
from setting import Rows, Setting, Step
from workers import Case

from qtool.errors import cause_in


def _run_transformers(setting: Setting) -> dict:
    if importlib.util.find_spec("transformers") is None:
        return {"lacks": "Run: pip install transformers"}
    prompt_tokens, new_tokens = decoding.lengths(setting)
    script = Path(__file__).with_name("transformers_peer.py")
    arguments = [script, json.dumps(setting.config), setting.device, prompt_tokens, new_tokens // 2]
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, env=packages.ORIGINAL_ENVIRONMENT, capture_output=True, text=True)
    print(done.stderr, file=sys.stderr, flush=True)
    if done.returncode:
        raise RuntimeError(cause_in(done.stderr) or f"it ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def _beside_ours(row: dict, rows: Rows) -> dict:
    ours = decoding.as_shipped(rows)
    if not ours or "lacks" in row:
        return {}
    phases = ("decode", "prefill")
    return {f"our {phase}, times": ours[f"{phase} tokens/s"] / row[f"{phase} tokens/s"] for phase in phases}


def transformers(setting: Setting) -> Step:
    case = Case({"model": "bf16, not compiled"}, partial(_run_transformers, setting))
    return Step([case], compare=_beside_ours)
