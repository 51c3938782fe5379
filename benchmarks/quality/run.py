"""Quality, time and memory of qtool and its peers at int4, groups of 32, with a float embedding and head.

    python benchmarks/quality/run.py --calibration wiki.valid.raw --wikitext wiki.test.raw

Entrants run one after another on the CPU, each in its own process, on the same calibration tokens. A run
replaces the stored result of each entrant that it names, and keeps the others. Needs Linux and the dev extra.
"""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path

import entrants
import table
import texts
from processes import apart, measure


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def named_spec(text: str) -> tuple[str, entrants.Qtool]:
    match = re.fullmatch(r"(\w[\w.+-]*)=(.+)", text, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError("expected NAME=JSON")
    calibrated = bool(re.search("gptq|awq|-sq|auto|static|kv_cache", match[2]))
    return match[1], entrants.Qtool(json.dumps(json.loads(match[2])), calibrated)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--calibration", type=Path, help="text to calibrate on")
    add("--wikitext", type=Path, help="encyclopedic text to evaluate on")
    add("--third", type=Path, help="text for the third domain (default: the system's licence texts)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--only", metavar="NAME,...", help=", ".join(entrants.standard(1, [])) + ", or a --spec's name")
    add("--spec", type=named_spec, action="append", default=[], metavar="NAME=JSON", help="a qtool entrant")
    add("--sequences", type=positive, default=64, help="calibration sequences of 512 tokens")
    add("--windows", type=positive, default=texts.WINDOWS, help="scored sequences in each domain")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--auto-round-iters", type=positive, default=200, help="steps for each block (its default: 200)")
    add("--auto-round-eager", action="store_true", help="turn off its torch.compile")
    add("--work", type=Path, default=Path("build/quality"), help="holds environments and results")
    add("--rescore", action="store_true", help="score the folders of earlier runs, and quantize nothing")
    add("--table", action="store_true", help="print the model's stored results, and run nothing")
    return parser


def chosen(arguments: argparse.Namespace) -> dict[str, entrants.Entrant]:
    options = ["--iters", str(arguments.auto_round_iters)]
    if arguments.auto_round_eager:
        options.append("--eager")
    known = entrants.standard(arguments.sequences, options)
    for name, entrant in arguments.spec:
        if name in known:
            raise ValueError(f"There is already an entrant named {name}.")
        known[name] = entrant
    names = arguments.only.split(",") if arguments.only else list(known)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"No entrant is named {unknown[0]}. Choose from {', '.join(known)}.")
    return {name: known[name] for name in names}


def domain_files(arguments: argparse.Namespace) -> dict[str, list[Path]]:
    third = {arguments.third.name: [arguments.third]} if arguments.third else {"Legal": texts.LEGAL}
    return {"WikiText": [arguments.wikitext], "Code": texts.CODE, **third}


def earlier_result(file: Path, setup: dict) -> dict:
    """An earlier run's cost and facts, without its scores. Only the evaluation text may differ."""
    result = json.loads(file.read_text()) if file.exists() else {}
    if "folder" not in result:
        raise ValueError(f"No finished run is recorded in {file}. Leave out --rescore.")
    if any(result["setup"][key] != setup[key] for key in ("calibration", "threads")):
        raise ValueError(f"The run in {file} had other calibration tokens or threads. Give the same again.")
    return {key: value for key, value in result.items() if key not in ("setup", "error", "scores")}


def start_afresh(run: Path, calibration: texts.Windows) -> Path:
    """Empty an entrant's folder, and return the file of calibration tokens that it then holds."""
    shutil.rmtree(run, ignore_errors=True)
    run.mkdir(parents=True)
    tokens = run / "calibration.jsonl"
    tokens.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in calibration))
    return tokens


def main() -> int:
    parser = command_line()
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    threads = arguments.threads
    folder = work / "results" / re.sub(r"[^\w.-]+", "--", arguments.model).strip("-.")
    if arguments.table:
        print(table.markdown(folder))
        return 0
    if not (arguments.calibration and arguments.wikitext):
        parser.error("--calibration and --wikitext are required")
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads), CUDA_VISIBLE_DEVICES="")
    try:
        field = chosen(arguments)
        sources = (arguments.model, arguments.calibration, arguments.sequences, domain_files(arguments))
        model, calibration, domains = apart("texts", "prepare", *sources, arguments.windows)
    except Exception as error:
        parser.error(str(error))
    setup = {
        "model": arguments.model,
        "threads": threads,
        "sequences": arguments.sequences,
        "windows": arguments.windows,
        "calibration": texts.digest(calibration),
        "evaluation": {name: texts.digest(windows) for name, windows in domains.items()},
    }
    try:
        earlier = {
            name: earlier_result(folder / f"{name}.json", setup) for name in field if arguments.rescore
        }
    except ValueError as error:
        parser.error(str(error))
    failed = False
    for name, entrant in field.items():
        print(f"Running {name}", file=sys.stderr)
        result = {"name": name, "setup": setup} | earlier.get(name, {})
        try:
            if not arguments.rescore:
                run = folder / "runs" / name
                tokens = start_afresh(run, calibration)
                stdout, cost = measure(entrant.command(model, tokens, run / "model", work, threads), run)
                result |= cost | entrant.facts(stdout)
            result |= apart("evaluator", "score", result["folder"], model, domains, folder)
        except Exception as error:
            failed = True
            result["error"] = str(error) or repr(error)
            print(f"{name} failed: {result['error']}", file=sys.stderr)
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(table.markdown(folder))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
