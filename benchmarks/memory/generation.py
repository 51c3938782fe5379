"""The peak memory of generation, as a multiple of the model's weights and state. Linux only.

The peak is that of `qtool generate`, tokenizer included, less that of a process that only imports torch. The
weights are the bytes of the file, or of the folder's safetensors files. The state is what the sequence needs
at its last token, with keys and values in 16 bits. Snapshots count as excess.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

MIB = 2**20
SENTENCE = "The keeper of the lighthouse wrote down the weather each morning, and then went back to sleep. "

# This process never imports torch, since a child's peak starts from its parent's.
_STATE_BYTES = """
import sys
from pathlib import Path
from qtool.models.native import NativeModel
from qtool.models.state_size import state_bytes
print(state_bytes(NativeModel(Path(sys.argv[1])).config, int(sys.argv[2]), kv_itemsize=2, rings=True))
"""


def run_python(*arguments: object) -> tuple[str, int]:
    """Return what a Python process prints, and its peak in bytes."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command[:5])} failed: {printed}")
    return printed, 1024 * usage.ru_maxrss


def measure(model: Path, *, folder: Path, idle: int, options: list[object]) -> str:
    printed, peak = run_python("-m", "qtool", "generate", model, *options, "--json")
    result = json.loads(printed)
    length = result["prompt_tokens"] + len(result["samples"][0]["tokens"])
    state = int(run_python("-c", _STATE_BYTES, folder, length)[0])
    files = list(model.glob("*.safetensors")) if model.is_dir() else [model]
    weights = sum(file.stat().st_size for file in files)
    used = peak - idle
    sizes = [f"{size / MIB:.0f}" for size in (weights, state, used)]
    return f"| {model.name} | {length} | {' | '.join(sizes)} | {used / (weights + state):.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to 'qtool generate'.")
    parser.add_argument("folder", type=Path, help="A quantized folder.")
    parser.add_argument("artifacts", type=Path, nargs="*", help="Files that were exported from it.")
    parser.add_argument("--sentences", type=int, default=24, help="Each adds about 21 tokens to the prompt.")
    given, extra = parser.parse_known_args()
    options = ["--prompt", SENTENCE * given.sentences, "--max-new-tokens", 128, *extra]
    _, idle = run_python("-c", "import torch")
    print(f"An idle torch takes {idle / MIB:.0f} MiB.\n")
    print("| Model | Tokens | Weights, MiB | State, MiB | Peak over idle, MiB | Times |\n" + "|---" * 6 + "|")
    for model in [given.folder, *given.artifacts]:
        print(measure(model, folder=given.folder, idle=idle, options=options), flush=True)


if __name__ == "__main__":
    main()
