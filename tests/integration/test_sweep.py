"""A sample of sweep.py's cells, and the page that is made from them."""

import pytest

from qtool.formats.names import COMPILED
from qtool.spec.keys import KEYS
from tests.helpers import sweep

WORKS = sweep.documented()
GOOD = [cell for cell in sweep.cells() if (cell.scheme, cell.format) in WORKS]
SAMPLE = [
    *sweep.covering([cell for cell in GOOD if cell.format not in COMPILED], 1),
    *sweep.covering([cell for cell in sweep.cells() if (cell.scheme, cell.format) not in WORKS], 1),
    sweep.Cell("`w4a8-awq`", "float16", "so", "gemma3_text"),
    sweep.Cell("`auto`", "bfloat16", "pte", "phi3"),
]


@pytest.mark.parametrize("cell", SAMPLE, ids="/".join)
@pytest.mark.slow
def test_a_cell_works_or_is_refused_early_as_the_page_says(cell):
    assert sweep.run(cell) == ((cell.scheme, cell.format) in WORKS)


@pytest.mark.slow
def test_the_page_is_current():
    assert sweep.tables() in sweep.PAGE.read_text(), "Run: python -m tests.helpers.sweep table"


def test_every_method_and_kind_of_number_is_swept():
    swept = [KEYS[key] for spec in sweep.SCHEMES.values() for key in spec or () if key in KEYS]
    for part in ("method", "bits", "activations", "number"):
        assert {getattr(key, part) for key in swept} == {getattr(key, part) for key in KEYS.values()}
