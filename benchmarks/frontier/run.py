"""KL against size, for qtool and its peers, in the formats that people ship.

    python benchmarks/frontier/run.py --wikitext wiki.test.raw --plot docs/kl-against-size.svg

Everyone calibrates on the tokens that qtool takes from its shipped corpus. llama.cpp scores the GGUF
files, and transformers the folders. Results are kept in --work, and only missing ones are made. This needs
Linux, cmake and the dev extra.
"""

import argparse
import json
import os
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path

BENCHMARKS = Path(__file__).absolute().parents[1]
sys.path += [str(BENCHMARKS / "quality"), str(BENCHMARKS / "speed")]

import contestants  # noqa: E402
from commands import note  # noqa: E402
from processes import measure  # noqa: E402
from workshop import Workshop  # noqa: E402


def command_line() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--wikitext", type=Path, required=True, help="encyclopedic text to evaluate on")
    add("--only", default="*", metavar="GLOB", help="run only these, by MODEL/MAKER/LABEL")
    add("--again", action="store_true", help="replace the kept results of those that run")
    add("--plot", type=Path, help="write an SVG of all the kept results")
    add("--windows", type=int, default=8, help="of 512 tokens, in each domain")
    add("--auto-round-iters", type=int, default=200, help="steps for each block (its default: 200)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--work", type=Path, default=Path("build/frontier"))
    return parser.parse_args()


def make(contestant: contestants.Contestant, workshop: Workshop, run: Path) -> dict:
    """Quantize the model in the empty folder `run`. Return what that cost, and where the result is."""
    output = run / ("model.gguf" if contestant.is_gguf else "model")
    _, cost = measure(contestant.command(workshop, output), run)
    files = [output]
    if not contestant.is_gguf:
        output = next(
            output.rglob("config.json")
        ).parent  # auto-round writes into a folder of its own choice.
        files = list(output.glob("*.safetensors"))
    size = sum(file.stat().st_size for file in files)
    names = {"maker": contestant.maker, "label": contestant.label, "is_gguf": contestant.is_gguf}
    return names | cost | {"bytes": size, "path": str(output)}


def result_of(
    contestant: contestants.Contestant, workshop: Workshop, *, runs: bool, again: bool
) -> dict | None:
    """Return a contestant's result. If it `runs`, what is missing of that is made first."""
    run = workshop.folder / "runs" / contestant.maker / contestant.label
    record = run / "result.json"
    if runs and (again or not record.exists()):
        note(f"Quantizing {workshop.model} by {contestant.maker}, as {contestant.label}")
        shutil.rmtree(run, ignore_errors=True)
        run.mkdir(parents=True)
        record.write_text(json.dumps(make(contestant, workshop, run)))
    if not record.exists():
        return None
    result = json.loads(record.read_text())
    if runs and result.get("windows") != workshop.windows:
        judge = workshop.kl_by_llama_cpp if contestant.is_gguf else workshop.kl_by_transformers
        result |= {"kl": judge(Path(result["path"])), "windows": workshop.windows}
        record.write_text(json.dumps(result))
    return result if result.get("windows") == workshop.windows else None


def table(results: list[dict]) -> str:
    domains = list(results[0]["kl"])
    rows = [["Maker", "File", "MB", *domains, "CPU minutes"], ["---"] * (len(domains) + 4)]
    for result in results:
        kls = [f"{result['kl'][domain]:.4f}" for domain in domains]
        minutes = f"{result['cpu_seconds'] / 60:.1f}"
        rows.append([result["maker"], result["label"], f"{result['bytes'] / 1e6:.1f}", *kls, minutes])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    arguments = command_line()
    threads = str(arguments.threads)
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads, CUDA_VISIBLE_DEVICES="")
    results_by_model = {}
    for model, field in contestants.by_model(arguments.auto_round_iters).items():
        workshop = Workshop(
            model=model,
            work=arguments.work.absolute(),
            wikitext=arguments.wikitext.absolute(),
            windows=arguments.windows,
            threads=arguments.threads,
        )
        results = []
        for contestant in field:
            runs = fnmatchcase(f"{model}/{contestant.maker}/{contestant.label}", arguments.only)
            if result := result_of(contestant, workshop, runs=runs, again=arguments.again):
                results.append(result)
        if results:
            results_by_model[model] = results
            print(f"{model}\n\n{table(results)}\n")
    if arguments.plot:
        import chart  # This imports torch, which would count in the memory of every later child process.

        chart.write(results_by_model, arguments.plot)


if __name__ == "__main__":
    main()
