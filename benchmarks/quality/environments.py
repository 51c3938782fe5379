"""A virtual environment for each peer, made on first use."""

import subprocess
import sys
from pathlib import Path

COMMON = ["torch==2.13.0", "accelerate==1.16.0", "compressed-tensors==0.20.1", "datasets==5.2.0"]
PINS = {
    "llm-compressor": ["llmcompressor==0.15.0", "transformers==5.21.0"],
    "auto-round": ["auto-round==0.16.1", "transformers==5.27.1"],
}


def python(peer: str, work: Path) -> Path:
    """The peer's interpreter. The environment is built again if its pins have changed."""
    folder = work / "environments" / peer
    interpreter = folder / "bin" / "python"
    stamp = folder / "requirements.txt"
    pins = [*COMMON, *PINS[peer]]
    if not stamp.exists() or stamp.read_text().split() != pins:
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *pins], check=True)
        stamp.write_text("\n".join(pins) + "\n")
    return interpreter
