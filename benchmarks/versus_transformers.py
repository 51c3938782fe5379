"""Decode speed against transformers in bf16: that part of speed/run.py."""

import argparse
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rounds", default="7")
parser.add_argument("--tokens", default="128")
given = parser.parse_args()
part = ["--tests", "decode", "--entrants", "so,bf16", "--extras", "none", "--decode-tokens", given.tokens]
rounds = ["--rounds", given.rounds, "--baseline-rounds", given.rounds]
sys.exit(
    subprocess.call([sys.executable, Path(__file__).parent / "speed" / "run.py", given.model, *part, *rounds])
)
