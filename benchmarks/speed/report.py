"""A run's results as Markdown. Each ratio is taken within a round, and then its median over the rounds."""

from collections.abc import Iterable
from statistics import median

from rounds import BASELINES, LLAMA, OURS
from workload import Test, decode_bytes, prefill_multiply_adds, state_size

TITLES = {
    "so": "qtool .so",
    "folder": "qtool folder",
    "bf16": "transformers bf16",
    "torch-int4": "PyTorch int4",
}


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})" if values else ""


def _ratios(above: list[float], below: list[float], factor: float = 1) -> list[float]:
    return [factor * a / b for a, b in zip(above, below, strict=False)]  # baselines run the first rounds only


def _llama(rates: dict[str, list[float]]) -> list[str]:
    """llama.cpp's settings, fastest first."""
    return sorted((name for name in rates if name.startswith(LLAMA)), key=lambda name: -median(rates[name]))


def _limit(run: dict, name: str, field: str) -> list:
    return [each[field] for each in run["results"].get(name, {}).get("machine", [])]


def _setup(run: dict) -> str:
    held = ", held to AVX2" if run["avx2"] else ""
    text = f"{run['model']} on {run['cpu']}{held}; threads: {run['threads']}; rounds: {run['rounds']}. "
    text += f"qtool `{run['source']}` with {', '.join(run['kernels'])}; torch {run['torch']}"
    reads = f"Weights read for a token: qtool {run['facts']['read_bytes']:,} bytes"
    if llama := run.get("llama"):
        text += f"; llama.cpp {llama.get('commit', '')} from {llama['package']}, {llama['type']}"
        difference = run["facts"]["read_bytes"] / llama["read_bytes"] - 1
        reads += f", llama.cpp {llama['read_bytes']:,} (qtool {difference:+.1%})"
    return f"{text}.\n\n{reads}."


def _speeds(run: dict, tests: dict[str, Test]) -> str:
    rows = []
    for name, test in tests.items():
        rates = run["results"][name]
        settings = _llama(rates)
        peer = rates[settings[0]] if settings else []
        for entrant in [*OURS, *settings, *BASELINES]:
            if entrant in rates:
                ratio = "1" if rates[entrant] is peer else _spread(_ratios(rates[entrant], peer), ".2f")
                rows.append([test.title, TITLES.get(entrant, entrant), _spread(rates[entrant], ".1f"), ratio])
    legend = (
        "Medians, with the lowest and highest round. Ratios are to llama.cpp's best setting in each test."
    )
    return f"{legend}\n\n" + _table(["Test", "Entrant", "Tokens/s", "Ratio to llama.cpp"], rows)


def _shares(run: dict, tests: dict[str, Test]) -> str:
    facts = run["facts"]
    rows = []
    memory = _limit(run, "bandwidth", "memory")
    model = _limit(run, "bandwidth", "model")
    peak = _limit(run, "peak", "rate")
    for name, test in tests.items():
        rates = run["results"][name]
        limits = [("read bandwidth", memory, "GB/s"), ("read bandwidth at the model's size", model, "GB/s")]
        if test.prefill:
            instruction = "".join(_limit(run, "peak", "instruction")[:1])
            limits = [(f"int8 peak, {instruction}", peak, "G multiply-adds/s")]
        for title, limit, unit in limits:
            if not limit:
                continue
            row = [test.title, title, f"{_spread([value / 1e9 for value in limit], '.1f')} {unit}"]
            for entrant in [*(each for each in OURS if each in rates), *_llama(rates)[:1]]:
                read = (facts if entrant in OURS else run["llama"])["read_bytes"]
                work = prefill_multiply_adds(test, facts) if test.prefill else decode_bytes(test, read, facts)
                row.append(_spread(_ratios(rates[entrant], limit, work), ".0%"))
            rows.append(row)
    names = [TITLES.get(entrant, entrant) for entrant in [*OURS, LLAMA] if entrant in run["entrants"]]
    if not rows or not names:
        return ""
    legend = "Shares of the machine's limits. Decode counts weights and state, and prefill the linear layers."
    return f"{legend}\n\n" + _table(["Test", "Limit", "Measured", *names], rows)


def _memory(run: dict) -> str:
    memory = run.get("memory")
    if not memory:
        return ""
    needed = run["facts"]["weight_bytes"] + state_size(run["facts"], memory["tokens"])
    above = {name: peak - memory["idle_bytes"] for name, peak in memory["peak_bytes"].items()}
    rows = ([TITLES[name], f"{size / 2**20:,.1f}", f"{size / needed:.2f}"] for name, size in above.items())
    return (
        f"Peak memory above an idle torch process ({memory['idle_bytes'] / 2**20:,.1f} MiB). The weights and "
        f"the state of {memory['tokens']} tokens take {needed / 2**20:,.1f} MiB.\n\n"
    ) + _table(["Entrant", "MiB", "Multiple of weights and state"], rows)


def _export(run: dict) -> str:
    export = run.get("export")
    if not export:
        return ""
    took = f"{export['seconds']:.0f} s (threads: {export['threads']})"
    return f"Exporting the quantized folder, with verification, took {took}."


def markdown(run: dict) -> str:
    tests = {name: Test(**fields) for name, fields in run["tests"].items()}
    parts = [_setup(run), tests and _speeds(run, tests), _shares(run, tests), _memory(run), _export(run)]
    return "\n\n".join(part for part in parts if part)
