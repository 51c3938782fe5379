"""Every scheme, dtype, format and family, on tiny models. A case works, or is refused before any work.

python -m tests.helpers.sweep table                    rewrites the table in docs/formats.md
python -m tests.helpers.sweep all|pairs [FORMAT...]    runs every case, or enough that every two choices meet

transformers judges a case that works, in two ways:

- The written file must give the logits that transformers computes from the file's weights. This finds a fault
  in running or compiling the model, at any number of bits.
- The file must be about as close to the original as a model that the compressed-tensors library has rounded
  to the same schemes. This finds a fault in quantizing.
"""

import functools
import itertools
import math
import random
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from qtool import api
from qtool.formats import compressed_tensors
from qtool.formats.names import COMPILED, FORMATS
from qtool.spec.grids import GRID_INFO, IQ4_NL, IQ4_XS, K_QUANTS
from tests.helpers import tiny
from tests.helpers.paths import ROOT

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
RTN = {"method": "rtn"}
# These need a wider model, and are swept on fewer families.
WIDE_SCHEMES = {
    "`int5`": {"linear:int5": {}},
    "`int6`": {"linear:int6": {}},
    "`affine4`": {"linear:affine4": RTN},
    **{f"`{grid}`": {f"linear:{grid}": RTN} for grid in (*K_QUANTS, IQ4_NL, IQ4_XS)},
    "`nvfp4`, weights alone": {"linear:nvfp4": RTN | {"activations": "float"}},
    "`nvfp4`, with activations": {"linear:nvfp4": RTN | FEW | {"activations": "rounded"}},
    "`mxfp4`, weights alone": {"linear:mxfp4": RTN | {"activations": "float"}},
    "`mxfp4`, with activations": {"linear:mxfp4": RTN | {"activations": "rounded"}},
    "`fp8-block`, weights alone": {"linear:fp8-block": {"activations": "float"}},
    "`fp8-block`, with activations": {"linear:fp8-block": {"activations": "rounded"}},
}
WIDE_FAMILIES = ("llama", "qwen3")
SCHEMES |= WIDE_SCHEMES
DTYPES = ("float32", "float16", "bfloat16")
PAGE = ROOT / "docs/formats.md"
# The limits below are distances between logits, relative to their size. Unrelated models are about 1.4 apart.
FLOAT_NOISE = 0.005  # A 16-bit model has a 16-bit cache.
KERNEL_NOISE = 0.04  # The CPU kernels round the inputs of weights under 8 bits to int8.
# transformers does not round activations or the cache here, as some schemes do.
INT8_ACTIVATION_NOISE = 0.05
FP8_ACTIVATION_NOISE = 0.1
FP4_ACTIVATION_NOISE = 0.35
CACHE_NOISE = 0.15
# On so small a model, two equally good ways to round lose different amounts.
MARGIN_OVER_ROUNDING = 1.3
# Phi-3 has one matrix where the manifest has a record for each part.
FUSED_MODULES = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj"}
_SCRATCH = tempfile.TemporaryDirectory()


class Case(NamedTuple):
    scheme: str
    dtype: str
    format: str
    family: str


def cases(formats=FORMATS):
    every = (Case(*each) for each in itertools.product(SCHEMES, DTYPES, formats, tiny.FAMILIES))
    return [case for case in every if case.scheme not in WIDE_SCHEMES or case.family in WIDE_FAMILIES]


def covering(candidates, together):
    """A few cases that have every combination of `together` choices which any candidate has."""
    left = list(candidates)
    chosen = []
    random.Random(0).shuffle(left)
    meetings = {case: set(itertools.combinations(enumerate(case), together)) for case in left}
    unmet = set().union(*meetings.values())
    while unmet:
        chosen.append(max(left, key=lambda case: len(meetings[case] & unmet)))
        unmet -= meetings[chosen[-1]]
    return chosen


@functools.cache
def source(family):
    """A tiny model with the settings of its family's real ones, which llama.cpp takes for granted."""
    usual = {
        "gemma2": {"query_pre_attn_scalar": 32},
        "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6},
        "phi3": {"partial_rotary_factor": 0.375, "original_max_position_embeddings": len(tiny.IDS)},
        "smollm3": {"no_rope_layers": [1, 1]},
    }
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    return tiny.family(Path(_SCRATCH.name, family), family, **sizes, **usual.get(family, {}))


@functools.cache
def _variant(family, name, **changes):
    return tiny.family(Path(_SCRATCH.name, f"{family}-{name}"), family, **changes)


def source_of(case):
    if case.scheme in WIDE_SCHEMES:  # llama.cpp runs no NVFP4 with a bias.
        sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
        return _variant(
            case.family, "wide", **sizes, attention_bias=False, mlp_bias=False, use_sliding_window=False
        )
    if (case.format, case.family) == ("mlx", "gemma3_text"):  # mlx-lm needs a block without a window.
        return _variant(case.family, "mlx", hidden_size=128, intermediate_size=192, head_dim=32)
    return source(case.family)


@functools.cache
def original(model):
    return tiny.transformers_logits(model)


def refusal(case):
    """The message with which a dry run refuses the case, or None."""
    output = Path(_SCRATCH.name, "unwritten")
    try:
        api.export(
            source_of(case),
            SCHEMES[case.scheme],
            output,
            format=case.format,
            dtype=case.dtype,
            dry_run=True,
        )
    except api.InputError as error:
        return str(error)
    return None


def distance(logits, expected):
    """This is steadier than the KL, which on these models differs threefold between equally good solves."""
    return float((logits - expected).norm() / expected.norm())


def noise(manifest, format):
    """How far the logits may be from those that transformers computes from the same weights."""
    if format == "hf":
        return FLOAT_NOISE
    if "kv_cache" in (manifest.get("spec") or {}):
        return CACHE_NOISE
    schemes = [layer["scheme"] for layer in manifest.get("layers", {}).values()]
    if any("-act-fp8" in scheme for scheme in schemes):
        return FP8_ACTIVATION_NOISE
    if any(re.search(r"-act-..fp4", scheme) for scheme in schemes):
        return FP4_ACTIVATION_NOISE
    if format == "pte" or any("-act-int8" in scheme for scheme in schemes):
        return INT8_ACTIVATION_NOISE
    if not all(re.match(r"int8|fp8", scheme) for scheme in schemes):
        return KERNEL_NOISE
    return FLOAT_NOISE


def nearest_plain_scheme(scheme):
    """Any other grid is judged by plain integers or FP8, of the same bits and groups."""
    grid = scheme.partition("-")[0]
    if grid == "fp8_block":
        return "fp8-g128"
    if grid.startswith("affine"):
        return scheme.replace("affine", "int") + "-asym"
    if grid not in GRID_INFO:
        return scheme
    info = GRID_INFO[grid]
    return f"int{info.bits}-g{info.groupsize}" + ("-asym" if info.has_offsets else "")


def round_to_nearest(weight, scheme):
    """The weight as compressed-tensors rounds it, for a scheme such as int4-g64-asym or fp8-channel."""
    scheme = nearest_plain_scheme(scheme)
    kind, bits, group_size = re.match(r"(int|fp)(\d)-(?:g(\d+)|channel)", scheme).groups()
    arguments = QuantizationArgs(
        num_bits=int(bits),
        type="int" if kind == "int" else "float",
        symmetric=not re.match(r"\w+-\w+-asym", scheme),
        strategy="channel",
    )
    groups = weight.reshape(-1, int(group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(1, keepdim=True), groups.amax(1, keepdim=True), arguments)
    return fake_quantize(groups, scales, zeros, arguments).reshape(weight.shape)


@torch.no_grad()
def loss_of_plain_rounding(case, manifest):
    """How far the logits move when each module is rounded to its scheme, with no code of qtool's."""
    layers = manifest.get("layers", {})
    model = tiny.transformers_model(source_of(case))
    for name, parameter in model.named_parameters():
        parent, _, module = name.removesuffix(".weight").rpartition(".")
        layer = layers.get(f"{parent}.{FUSED_MODULES.get(module, module)}".lstrip("."))
        if layer:
            parameter.copy_(round_to_nearest(parameter, layer["scheme"]))
        parameter.copy_(parameter.to(getattr(torch, case.dtype)))
    return distance(model(torch.tensor([tiny.IDS])).logits[0], original(source_of(case)))


def logits_of(path):
    runner = api.load(path, max_seq_length=len(tiny.IDS)).runner
    return torch.cat(list(runner.every_logit(tiny.IDS)))


def float_copy(case, written, folder):
    """Returns a folder that transformers can load, with the written file's weights as floats."""
    if case.format == "hf":
        return written.path
    model = written.path
    if case.format in COMPILED:
        # Weights cannot be read out of a compiled file, but the same spec gives the same weights again.
        spec = written.manifest.get("spec")
        options = {"format": "compressed-tensors", "dtype": case.dtype, "consumer": "transformers"}
        if case.scheme in WIDE_SCHEMES:  # Only qtool's own folder holds all of these.
            model = api.quantize(source_of(case), spec, folder / "again", dtype=case.dtype, verify=False).path
        else:
            # A .pte is solved with positive scales, and a folder otherwise with signed ones.
            alike = replace(compressed_tensors.CONSTRAINTS, signed_scales=case.format != "pte")
            with mock.patch.object(compressed_tensors, "CONSTRAINTS", alike):
                model = api.export(source_of(case), spec, folder / "again", **options, verify=False).path
    return api.export(model, output=folder / "floats", format="hf", dtype="float32", verify=False).path


def check_against_its_weights(logits, floats, limit):
    found = distance(logits, tiny.transformers_logits(floats))
    assert found < limit, f"The logits are {found:.3f} from those of the same weights."


def check_against_plain_rounding(logits, case, manifest, limit):
    found = distance(logits, original(source_of(case)))
    plain = loss_of_plain_rounding(case, manifest)
    allowed = math.hypot(MARGIN_OVER_ROUNDING * plain, limit)  # The two errors are independent.
    assert found < allowed, f"It loses {found:.3f}, and rounding {plain:.3f}."


def run(case):
    """Returns whether the case works. It raises an error if the output is wrong, or if a refusal is late."""
    steps = []
    model = source_of(case)
    options = {"format": case.format, "dtype": case.dtype, "progress": lambda *step: steps.append(step)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            written = api.export(model, SCHEMES[case.scheme], folder / "out", **options)
        except api.InputError as error:
            assert not steps and not list(folder.iterdir()), error
            assert str(error) == refusal(case)
            advice = re.search(r"quant='(.*)'", str(error))[1]
            assert api.export(model, advice, folder / "out", **options, dry_run=True).plan
            return False
        logits = logits_of(written.path)
        limit = noise(written.manifest, case.format)
        check_against_plain_rounding(logits, case, written.manifest, limit)
        # A .pte is solved for bfloat16 scales, so only a bfloat16 folder has the same weights.
        if case.format != "pte" or case.dtype == "bfloat16":
            check_against_its_weights(logits, float_copy(case, written, folder), limit)
    return True


def table():
    """The manual's table, from dry runs."""
    rows = [["Scheme", *(f"`{format}`" for format in FORMATS)], ["---"] * (1 + len(FORMATS))]
    for scheme in SCHEMES:
        refusals = [refusal(Case(scheme, "bfloat16", format, "llama")) for format in FORMATS]
        rows.append([scheme, *("no" if refused else "yes" for refused in refusals)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def documented_table():
    return re.search(r"(?m)^\| Scheme \| `so`.*\n(\|.*\n)+", PAGE.read_text())[0]


def documented():
    """The pairs of a scheme and a format that the manual says work together."""
    pairs = set()
    for line in documented_table().splitlines():
        scheme, *answers = line.strip("| ").split(" | ")
        pairs |= {
            (scheme, format) for format, answer in zip(FORMATS, answers, strict=True) if answer == "yes"
        }
    return pairs


def main(task, *formats):
    if task == "table":
        PAGE.write_text(PAGE.read_text().replace(documented_table(), table()))
        return 0
    chosen = cases(formats or FORMATS)
    works = documented()
    if task == "pairs":
        good = [case for case in chosen if (case.scheme, case.format) in works]
        chosen = covering(good, 2) + [case for case in chosen if (case.scheme, case.format) not in works]
    failed = False
    for case in chosen:
        try:
            worked = run(case)
            assert worked == ((case.scheme, case.format) in works), "The manual says otherwise."
            print("works" if worked else "refused", *case, sep="\t", flush=True)
        except Exception as error:
            failed = True
            print("FAILED", *case, repr(error), sep="\t", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
