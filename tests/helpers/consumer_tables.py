"""The tables of docs/servers.md that come from qtool/formats/consumers/table.py.

python -m tests.helpers.consumer_tables    rewrites them
"""

import re
from pathlib import Path

from qtool.formats.consumers import CONSUMERS, readers_of, serve_command
from qtool.formats.consumers.support import ACTIVATION_NAMES
from qtool.formats.names import FILES
from qtool.spec.grids import GRID_INFO
from tests.helpers.paths import ROOT

PAGE = ROOT / "docs/servers.md"
MIXES = {"any": "any", "fused": "one for each fused group", "none": "one for all layers"}


def either(values):
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def markdown(titles, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [titles, ["---"] * len(titles), *rows])


def format_name(consumer, format):
    return f"**`{format}`**" if readers_of(format)[0] is consumer else f"`{format}`"


def command(consumer):
    """The two commands that are too long for a table are described."""
    described = {
        "ollama": "`ollama create` with a Modelfile, then `ollama run`",
        "executorch": "ExecuTorch's `TextLLMRunner`, from Python",
    }
    path = Path("model.gguf" if set(consumer.formats) & set(FILES) else "out")
    return described.get(consumer.name) or f"`{serve_command(consumer, path)}`"


def models_refused(consumer):
    refused = [f"`{family}`" for family in consumer.unknown_families]
    refused += [f"`{family}` with a head of its own" for family in consumer.always_tied]
    return ", ".join(refused)


def consumers_table():
    rows = [
        [
            f"`{consumer.name}`",
            ", ".join(format_name(consumer, format) for format in consumer.formats),
            command(consumer),
            models_refused(consumer),
        ]
        for consumer in CONSUMERS.values()
    ]
    return markdown(["`--for`", "Formats", "Command", "Cannot run"], rows)


def conditions(kernel):
    found = []
    if kernel.tiles != ((1, 1),):
        found.append(f"shapes in multiples of {either(f'{rows} x {width}' for rows, width in kernel.tiles)}")
    if kernel.ordered:
        found.append("activation order too")
    if not kernel.float16:
        found.append("not in float16")
    if kernel.hardware:
        found.append(f"only on {kernel.hardware}")
    if kernel.caveat:
        found.append("with a warning")
    return "; ".join(found)


def kernel_cells(kernel):
    zero_points = {(True,): "no", (False,): "yes"}
    return [
        either(GRID_INFO[kernel.type].title.format(bits=bits) for bits in kernel.bits),
        either(size or "per channel" for size in kernel.groups) if kernel.groups else "any",
        zero_points.get(kernel.symmetric, "optional"),
        either(ACTIVATION_NAMES[each] for each in kernel.activations),
        conditions(kernel),
    ]


def limited_formats():
    for consumer in CONSUMERS.values():
        for format, support in consumer.formats.items():
            if support.kernels is not None:
                yield consumer, format, support


def schemes_table():
    rows = [
        [consumer.title, f"`{format}`", *kernel_cells(kernel)]
        for consumer, format, support in limited_formats()
        for kernel in support.kernels
    ]
    return markdown(["Consumer", "Format", "Weights", "Groups", "Zero points", "Activations", "Also"], rows)


def mixes_table():
    rows = [
        [consumer.title, MIXES[support.mixes], "may be quantized" if support.quantized_head else "float"]
        for consumer in CONSUMERS.values()
        if (support := consumer.formats.get("compressed-tensors"))
    ]
    return markdown(["Consumer of `compressed-tensors`", "Schemes", "Head"], rows)


def experts_table():
    rows = [
        [consumer.title, *kernel_cells(kernel)]
        for consumer in CONSUMERS.values()
        if (support := consumer.formats.get("compressed-tensors")) and support.experts
        for kernel in support.experts.kernels
    ]
    return markdown(["Consumer of experts", "Weights", "Groups", "Zero points", "Activations", "Also"], rows)


def current_page():
    """The page, with each generated table in the place of the one that has its titles."""
    page = PAGE.read_text()
    for table in (consumers_table(), schemes_table(), mixes_table(), experts_table()):
        titles = re.escape(table.partition("\n")[0])
        old = re.search(rf"(?m)^{titles}\n(\|.*\n)*", page)
        page = page[: old.start()] + table + page[old.end() :]
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
