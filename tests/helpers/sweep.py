"""Every scheme, dtype, format and family, on tiny models. A cell works, or is refused before any work.

python -m tests.helpers.sweep table              rewrite the tables in docs/support.md
python -m tests.helpers.sweep all|pairs [FORMAT...]    run every cell, or enough that every two choices meet
"""

import functools
import itertools
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from qtool import api
from qtool.formats.names import FORMATS
from tests.helpers import tiny

FEW = {"calibration_limit": 4, "calibration_seq_length": 64}
SCHEMES = {
    "Float": None,
    "`int2`": {"linear:int2": {}},
    "`int3-gptq`": {"linear:int3-gptq": FEW},
    "`int4`": {"linear:int4": {}},
    "`int4`, per channel": {"linear:int4": {"groupsize": 0}},
    "`int4`, groups of 16": {"linear:int4": {"groupsize": 16}},
    "`int4-gptq`": {"linear:int4-gptq": FEW},
    "`int4-awq`, zero points": {"linear:int4-awq": FEW | {"symmetric": False}},
    "`hqq`": {"linear:hqq": {}},
    "`int8`": {"linear:int8": {}},
    "`int8`, groups of 32": {"linear:int8": {"groupsize": 32}},
    "`a8w4dq`": {"linear:a8w4dq": {}},
    "`int8-sq`": {"linear:int8-sq": FEW},
    "`fp8`": {"linear:fp8": {}},
    "`fp8`, static": {"linear:fp8": FEW | {"activations": "static"}},
    "`w4a8-awq`": {"linear:w4a8-awq": FEW},
    "`auto`": {"linear:auto": FEW | {"bits": 5.5}},
    "`int4` and `embedding`": {"linear:int4": {}, "embedding": {"bitwidth": 8}},
    "`int8` and `kv_cache`": {"linear:int8": {}, "kv_cache": FEW},
}
DTYPES = ("float32", "float16", "bfloat16")
PAGE = Path(__file__).parents[2] / "docs/support.md"
_SCRATCH = tempfile.TemporaryDirectory()


class Cell(NamedTuple):
    scheme: str
    dtype: str
    format: str
    family: str


def cells(formats=FORMATS):
    return [Cell(*each) for each in itertools.product(SCHEMES, DTYPES, formats, tiny.FAMILIES)]


def covering(candidates, together):
    """Few cells in which every so many choices meet that can."""
    left, chosen = list(candidates), []
    random.Random(0).shuffle(left)
    meetings = {cell: set(itertools.combinations(enumerate(cell), together)) for cell in left}
    unmet = set().union(*meetings.values())
    while unmet:
        chosen.append(max(left, key=lambda cell: len(meetings[cell] & unmet)))
        unmet -= meetings[chosen[-1]]
    return chosen


@functools.cache
def source(family):
    """With the settings that its real models have, which llama.cpp takes for granted."""
    usual = {
        "gemma2": {"query_pre_attn_scalar": 32},
        "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6},
        "phi3": {"partial_rotary_factor": 0.375, "original_max_position_embeddings": len(tiny.IDS)},
        "smollm3": {"no_rope_layers": [1, 1]},
    }
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    return tiny.family(Path(_SCRATCH.name, family), family, **sizes, **usual.get(family, {}))


@functools.cache
def original(family):
    return tiny.transformers_logits(source(family))


def refusal(cell):
    """What a dry run says against it, if anything."""
    output = Path(_SCRATCH.name, "unwritten")
    try:
        api.export(
            source(cell.family),
            SCHEMES[cell.scheme],
            output,
            format=cell.format,
            dtype=cell.dtype,
            dry_run=True,
        )
    except api.InputError as error:
        return str(error)
    return None


def moved(family, logits):
    """Steadier than KL, which on these models differs threefold between two equally good solves."""
    return float((logits - original(family)).norm() / original(family).norm())


@functools.cache
def yardstick(family, dtype, spec):
    """How far transformers finds that the weights of this spec move the logits."""
    with tempfile.TemporaryDirectory() as folder:
        api.export(source(family), spec, folder, format="hf", dtype=dtype)
        return moved(family, tiny.transformers_logits(folder))


def run(cell):
    """Whether it works. One that does must be about as close to the original as its spec and bits allow."""
    steps, spec = [], SCHEMES[cell.scheme]
    with tempfile.TemporaryDirectory() as folder:
        options = {"format": cell.format, "dtype": cell.dtype, "progress": lambda *step: steps.append(step)}
        try:
            written = api.export(source(cell.family), spec, Path(folder, "out"), **options)
        except api.InputError as error:
            assert not steps and not list(Path(folder).iterdir()) and str(error) == refusal(cell), error
            advice = re.search(r"--quant '(.*)'", str(error))[1]
            assert api.export(source(cell.family), advice, Path(folder, "out"), **options, dry_run=True).plan
            return False
        logits = torch.cat(list(api.load(written.path, max_seq_length=64).runner.every_logit(tiny.IDS)))
    lost = yardstick(cell.family, cell.dtype, json.dumps(written.manifest["spec"])) if spec else 0
    found, kl = moved(cell.family, logits), tiny.kl(original(cell.family), logits)
    rounds = cell.format == "pte" or re.search("-act-|kv_cache", str(written.manifest))
    layers = written.manifest.get("layers", {}).values()
    bits = 4 if "fp8" in cell.scheme else min([8, *(int(layer["scheme"][3]) for layer in layers)])
    assert found < 1.25 * lost + (0.15 if "kv_cache" in cell.scheme else 0.04 if rounds else 0.01), (
        found,
        lost,
    )
    assert kl < 40 * 4**-bits + (0.02 if rounds else 0.002), kl
    return True


def tables():
    def table(title, rows, cell):
        lines = [[title, *(f"`{name}`" for name in FORMATS)], ["---"] * (1 + len(FORMATS))]
        lines += [
            [name, *("no" if refusal(cell(row, each)) else "yes" for each in FORMATS)]
            for name, row in rows.items()
        ]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    by_scheme = table(
        "Scheme", {name: name for name in SCHEMES}, lambda s, f: Cell(s, "bfloat16", f, "llama")
    )
    by_family = table(
        "Family", {f"`{n}`": n for n in tiny.FAMILIES}, lambda n, f: Cell("`int4`", "bfloat16", f, n)
    )
    return f"{by_scheme}\n{by_family}"


def documented():
    """The schemes and formats that the page says work together."""
    rows = (line.strip("| ").split(" | ") for line in PAGE.read_text().splitlines() if line.startswith("| "))
    return {
        (row[0], name) for row in rows for name, word in zip(FORMATS, row[1:], strict=True) if word == "yes"
    }


def main(task, *formats):
    if task == "table":
        PAGE.write_text(re.sub(r"(?ms)^\| Scheme.*\|\n", lambda _: tables(), PAGE.read_text()))
        return 0
    every, works, failed = cells(formats or FORMATS), documented(), 0
    if task == "pairs":
        good = [cell for cell in every if (cell.scheme, cell.format) in works]
        every = covering(good, 2) + [cell for cell in every if (cell.scheme, cell.format) not in works]
    for cell in every:
        try:
            worked = run(cell)
            assert worked == ((cell.scheme, cell.format) in works), "the page says otherwise"
            print("works" if worked else "refused", *cell, sep="\t", flush=True)
        except Exception as error:
            failed += 1
            print("FAILED", *cell, repr(error), sep="\t", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
