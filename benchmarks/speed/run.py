"""Speed of qtool against a native build of llama.cpp at Q4_0, and against the machine's limits.

    python benchmarks/speed/run.py [MODEL]
    python benchmarks/speed/run.py --tests decode --entrants folder,llama.cpp --extras none --rounds 3

Entrants take turns in rounds, at equal threads. What is built is kept in --work and used again.
Needs Linux, CMake, a C++ compiler and the dev extra.
"""

import argparse
import importlib.metadata
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import llama
import machine
import ours
import report
from commands import BenchmarkError, note, remembered
from rounds import BASELINES, LLAMA, OURS, Turn, interleave, worker_turns
from workload import Test, folder_facts, gguf_read_bytes

BYTES_TOLERANCE = 0.05
HELD_TO_AVX2 = {"QTOOL_CPU_PATH": "avx2", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
LLAMA_SETTINGS = {
    "--flash": "llama.cpp's flash attention; ",
    "--repack": "llama.cpp's repacking of weights; ",
}
ORDER = ["bandwidth", "decode", "deep", "peak", "prefill"]  # each limit runs beside the tests that it bounds


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def some_of(known: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}, or none")
        return [name for name in known if name in names]

    return parse


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    for flag, known in {
        "--tests": ["decode", "deep", "prefill"],
        "--entrants": [*OURS, LLAMA, *BASELINES],
        "--extras": ["bandwidth", "peak", "memory"],
        "--flash": ["on", "off"],
        "--repack": ["on", "off"],
    }.items():
        what = LLAMA_SETTINGS.get(flag, "")
        add(
            flag,
            type=some_of(known),
            default=known,
            metavar="NAME,...",
            help=f"{what}default: {','.join(known)}",
        )
    add("--no-baselines", action="store_true", help=f"leave out {' and '.join(BASELINES)}")
    for flag, default, what in [
        ("--rounds", 7, "turns for each entrant"),
        ("--baseline-rounds", 2, "turns for the baselines, which skip the deep test"),
        ("--decode-tokens", 128, "decoded from position 0"),
        ("--prefill-tokens", 512, "the prompt's length"),
        ("--deep-tokens", 32, "decoded from position --depth"),
        ("--depth", 2000, "where the deep test starts"),
        ("--threads", machine.cores(), "for every entrant"),
    ]:
        add(flag, type=positive, default=default, metavar="N", help=f"{what} (default: {default})")
    add("--same-head", action="store_true", help="give llama.cpp's head qtool's 8 bits, in place of Q6_K")
    add("--avx2", action="store_true", help="hold every entrant to AVX2")
    add("--work", type=Path, default=Path("build/speed"), help="holds builds, models and results")
    add("--json", type=Path, metavar="FILE", help="where to save the results (default: in --work)")
    return parser


def chosen_tests(arguments: argparse.Namespace) -> dict[str, Test]:
    tests = {
        "decode": Test(arguments.decode_tokens),
        "deep": Test(arguments.deep_tokens, arguments.depth),
        "prefill": Test(arguments.prefill_tokens, prefill=True),
    }
    return {name: tests[name] for name in arguments.tests}


def llama_turns(
    arguments: argparse.Namespace, model: Path, kept: Path, run: dict, stack: ExitStack
) -> list[Turn]:
    work = arguments.work
    threads = arguments.threads
    rounds = arguments.rounds
    built = llama.programs(work, arguments.avx2)
    q4_0 = partial(
        llama.q4_0, model, kept, work=work, built=built, threads=threads, same_head=arguments.same_head
    )
    file = q4_0()
    share = run["facts"]["expert_share"]
    theirs = remembered(file.with_suffix(".json"), lambda: gguf_read_bytes(file, llama.source(work), share))
    read = run["facts"]["read_bytes"]
    if abs(read / theirs - 1) > BYTES_TOLERANCE:
        raise BenchmarkError(
            f"For a token, qtool reads {read:,} bytes of weights and llama.cpp {theirs:,}. "
            f"They differ by more than {BYTES_TOLERANCE:.0%}, so their speeds cannot be compared. "
            "If the head is a large part of the model, try --same-head."
        )
    kind = "Q4_0 with a Q8_0 head" if arguments.same_head else "Q4_0"
    run["llama"] = {"package": f"{llama.PACKAGE} {llama.VERSION}", "type": kind, "read_bytes": theirs}
    turns = []
    for flash in arguments.flash:
        is_fused = llama.runs(built, file, flash)
        if not is_fused:
            note(f"With flash attention {flash}, llama.cpp fails on fused q, k and v, so it gets them apart.")
        own_file = file if is_fused else q4_0(fuse_qkv=False)
        setting = f"{LLAMA}, flash attention {flash}" + ("" if is_fused else ", q, k and v apart")
        for (name, test), repack in product(chosen_tests(arguments).items(), arguments.repack):
            bench = llama.Bench(
                built, own_file, test, threads=threads, rounds=rounds, flash=flash, repack=repack == "on"
            )
            stack.enter_context(closing(bench))
            turns.append(Turn(name, f"{setting}, repacking {repack}", rounds, bench))
    return turns


def limit_turns(arguments: argparse.Namespace, read_bytes: int) -> list[Turn]:
    work = arguments.work
    threads = arguments.threads
    turns = []
    if "bandwidth" in arguments.extras and {"decode", "deep"} & set(arguments.tests):
        measure = partial(machine.bandwidth, work, threads, read_bytes)
        turns.append(Turn("bandwidth", "machine", arguments.rounds, measure))
    if "peak" in arguments.extras and "prefill" in arguments.tests:
        measure = partial(machine.peak, work, threads, arguments.avx2)
        turns.append(Turn("peak", "machine", arguments.rounds, measure))
    return turns


def benchmark(arguments: argparse.Namespace, model: Path, kept: Path) -> dict:
    threads = arguments.threads
    entrants = arguments.entrants
    tests = chosen_tests(arguments)
    folder = ours.quantized(model, kept, threads)
    facts = folder_facts(folder)
    run = {name: getattr(arguments, name) for name in ("model", "threads", "rounds", "avx2", "entrants")}
    run |= {"cpu": machine.cpu_name(), "torch": importlib.metadata.version("torch"), "facts": facts}
    run |= {"source": ours.source_hash(), "kernels": ours.kernels(folder, threads)}
    with ExitStack() as stack:
        theirs = llama_turns(arguments, model, kept, run, stack) if LLAMA in entrants else []
        paths = {"folder": folder} if "folder" in entrants else {}
        if "so" in entrants:
            length = max((test.depth + test.tokens for test in tests.values()), default=0)
            length = max(length, arguments.prefill_tokens + arguments.decode_tokens)  # the memory's test
            file, run["export"] = ours.exported(folder, length, threads)
            paths = {"so": file, **paths}
        workers = partial(worker_turns, threads=threads, vocabulary=facts["vocabulary"], stack=stack)
        turns = limit_turns(arguments, facts["read_bytes"])
        for name, path in paths.items():
            turns += workers(name, path, tests, arguments.rounds)
        turns += theirs
        shallow = {name: test for name, test in tests.items() if not test.depth}
        for name in BASELINES:
            if name in entrants:
                turns += workers(name, model, shallow, min(arguments.baseline_rounds, arguments.rounds))
        run["results"] = interleave(sorted(turns, key=lambda turn: ORDER.index(turn.test)))
    run["tests"] = {name: asdict(test) for name, test in tests.items() if name in run["results"]}
    if theirs:
        run["llama"]["commit"] = theirs[0].take.commit
    if "memory" in arguments.extras and paths:
        note("Measuring memory")
        run["memory"] = ours.memory(paths, arguments.prefill_tokens, arguments.decode_tokens, threads)
    return run


def main() -> int:
    parser = command_line()
    arguments = parser.parse_args()
    if arguments.no_baselines:
        arguments.entrants = [name for name in arguments.entrants if name not in BASELINES]
    if not arguments.entrants or not arguments.flash or not arguments.repack:
        parser.error("--entrants, --flash and --repack each need at least one name")
    if arguments.avx2 and not machine.has_avx2():
        parser.error("--avx2 needs a CPU that has AVX2")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is not a folder")
    arguments.work = arguments.work.absolute()
    threads = str(arguments.threads)
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads, CUDA_VISIBLE_DEVICES="")
    os.environ.update(HELD_TO_AVX2 if arguments.avx2 else {})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or stopped workers would be left behind
    note(f"Measuring {ours.package()}")
    try:
        model, name = ours.locate(arguments.model)
        kept = arguments.work / "models" / name
        kept.mkdir(parents=True, exist_ok=True)
        run = benchmark(arguments, model, kept)
    except BenchmarkError as error:
        note(str(error))
        return 1
    file = arguments.json or kept / time.strftime("results-%Y%m%d-%H%M%S.json")
    file.write_text(json.dumps(run, indent=1) + "\n")
    note(f"Saved {file}")
    print(report.markdown(run))
    return 0


if __name__ == "__main__":
    sys.exit(main())
