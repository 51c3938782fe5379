"""qtool's GPTQ as Q4_0, beside llama.cpp's own Q4_0 with an importance matrix. llama.cpp measures both.

They calibrate on the same tokens. What is built is kept in --work.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf

from qtool import hub
from qtool.models.native import NativeModel

sys.path.append(str(Path(__file__).parents[1] / "quality"))
import texts

SPEC = {"linear:int4-gptq": {"groupsize": 32}, "embedding": {"bitwidth": 8, "groupsize": 32}}


def make(path: Path, *command: object) -> str:
    if path.exists():
        return ""
    print(f"Making {path.name}", file=sys.stderr)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        path.unlink(missing_ok=True)
        sys.exit(done.stderr[-2000:])
    return done.stdout


def build(model: str, calibration: Path, work: Path, threads: int) -> tuple[Path, dict[str, Path]]:
    folder, windows, _ = texts.prepare(model, calibration, 64, {}, 0)
    ids = work / "ids.jsonl"
    ids.write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in windows))
    text = work / "text.txt"
    text.write_text("".join(map(NativeModel(Path(folder)).tokenizer.decode, windows)))
    floats, matrix, theirs, ours = (work / f"{name}.gguf" for name in ("float", "imatrix", "theirs", "ours"))
    export = [sys.executable, "-m", "qtool", "export", folder, "--threads", threads]
    make(floats, *export, "--dtype", "fp16", "-o", floats)
    make(
        matrix, "llama-imatrix", "-m", floats, "-f", text, "-c", 512, "-t", threads, "--no-ppl", "-o", matrix
    )
    make(theirs, "llama-quantize", "--imatrix", matrix, floats, theirs, "Q4_0", threads)
    make(ours, *export, "--quant", json.dumps(SPEC), "--calibration", ids, "-o", ours)
    return floats, {"qtool": ours, "llama.cpp": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=Path, required=True, help="wiki.valid.raw")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--work", type=Path, default=Path("build/gguf"))
    parser.add_argument(
        "--chunks", type=int, default=16, help="Of 512 tokens, whose second halves are scored."
    )
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    if not shutil.which("llama-perplexity"):
        sys.exit("Put llama.cpp's programs on the path.")
    work = given.work
    work.mkdir(parents=True, exist_ok=True)
    floats, files = build(str(hub.resolve(given.model).path), given.calibration, work, given.threads)
    code = work / "code.txt"
    code.write_text("\n".join(file.read_text() for file in texts.CODE))
    found = {
        name: {"tensor MB": sum(int(t.n_bytes) for t in gguf.GGUFReader(file).tensors) / 1e6}
        for name, file in files.items()
    }
    for domain, text in {"WikiText": given.wikitext, "code": code}.items():
        base = work / f"{domain}-{given.chunks}.logits"
        score = [
            "llama-perplexity",
            "-c",
            512,
            "-b",
            512,
            "-t",
            given.threads,
            "--chunks",
            given.chunks,
            "--kl-divergence-base",
            base,
        ]
        make(base, *score, "-m", floats, "-f", text)
        for name, file in files.items():
            printed = make(work / f"KL of {name}", *score, "-m", file, "--kl-divergence")
            found[name][domain] = float(re.search(r"Mean +KLD: +(\S+)", printed)[1])
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
