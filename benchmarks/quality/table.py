"""Stored results as Markdown. Only those with the same tokens and threads share a table."""

import json
from collections.abc import Iterable
from pathlib import Path

from texts import LENGTH, WINDOWS


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _entrant(result: dict) -> str:
    name = result["name"] + (" (not int4 g32)" if result["off_grid"] else "")
    scores = [
        f"**{each['kl']:.4f}** / {each['top1_agreement']:.1%} / {each['perplexity']:.2f}"
        for each in result["scores"].values()
    ]
    times = [f"{result[key]:.0f}" for key in ("wall_seconds", "cpu_seconds")]
    settings = f"{result['version']}: {result['settings']}"
    tokens = f"{result['calibration_tokens']:,}"
    peak = f"{result['peak_bytes'] / 2**20:,.0f}"
    return _row([name, *scores, *times, peak, tokens, settings])


def _table(results: list[dict]) -> str:
    setup = results[0]["setup"]
    hashes = ", ".join(f"{name} `{value}`" for name, value in setup["evaluation"].items())
    header = ["Entrant", *setup["evaluation"], "Wall s", "CPU s", "Peak MiB", "Tokens", "Settings"]
    lines = [
        f"{setup['model']}; threads: {setup['threads']}; calibration: {setup['sequences']} x {LENGTH} tokens "
        f"(`{setup['calibration']}`). Each domain gives **KL** / top-1 agreement / perplexity on "
        f"{setup.get('windows', WINDOWS)} x {LENGTH} tokens ({hashes}).",
        "",
        _row(header),
        _row(["---"] * len(header)),
    ]
    if scored := [result for result in results if "error" not in result]:
        floats = [f"0 / 100% / {each['reference_perplexity']:.2f}" for each in scored[0]["scores"].values()]
        lines.append(_row(["original", *floats, "", "", "", "", "float32"]))
        scored.sort(key=lambda result: sum(each["kl"] for each in result["scores"].values()))
        lines += map(_entrant, scored)
    lines += [f"\n{result['name']} failed: {result['error']}" for result in results if "error" in result]
    return "\n".join(lines)


def markdown(folder: Path) -> str:
    groups: dict[str, list[dict]] = {}
    for file in sorted(folder.glob("*.json")):
        result = json.loads(file.read_text())
        groups.setdefault(json.dumps(result["setup"]), []).append(result)
    return "\n\n".join(map(_table, groups.values())) or f"No results in {folder}."
