"""A rank's columns of a weight have the values of the whole weight's, on every grid."""

import pytest
import torch

from qtool.errors import InputError
from qtool.kernels.cpu import cpu_kernel
from qtool.models.column_cuts import part_scheme, quantized_columns
from qtool.models.native import NativeModel
from qtool.models.tensor_parallel import check_cuts, rank_constraints
from qtool.spec import Scheme
from qtool.spec.constraints import ANY
from tests.helpers import tiny
from tests.helpers.kernel_cases import CPU
from tests.helpers.matrices import EVERY_GRID, random_weight

DOWN = "model.layers.0.mlp.down_proj"
WIDTH = 768
NO_PARTS = {
    256: [],
    192: ["fp8_block"],
    48: ["iq4_nl", "iq4_xs", "mxfp4", "fp8_block"],
    24: ["iq4_nl", "iq4_xs", "nvfp4", "mxfp4", "fp8_block"],
}


@pytest.mark.parametrize("width", NO_PARTS)
def test_each_part_is_exact_and_runs_on_the_kernels(width):
    for scheme in EVERY_GRID:
        assert (part_scheme(scheme, width) is None) == (scheme.type in NO_PARTS[width])
        if scheme.type in NO_PARTS[width]:
            continue
        weight = random_weight(scheme, 5, WIDTH)
        columns = slice(width, 2 * width)
        part = quantized_columns(weight, columns, DOWN)
        expected = weight.dequantize()[:, columns]
        assert torch.equal(part.dequantize(), expected)
        assert part.scheme == scheme or not scheme.fits(width)
        assert cpu_kernel.supports(part.scheme, width, CPU) is None
        rows = cpu_kernel.read_rows(torch.arange(5)[None], cpu_kernel.pack(part), torch.float32)
        assert torch.equal(rows, expected)


def test_a_cut_inside_a_block_is_said_or_refused(tmp_path, caplog):
    config = NativeModel(tiny.write(tmp_path / "m", intermediate_size=256, num_key_value_heads=2)).config
    q4_k = Scheme.on("q4_k")
    check_cuts(config, {DOWN: Scheme.on("fp8_block")}, ranks=2)
    assert not caplog.text
    check_cuts(config, {DOWN: q4_k}, ranks=2)
    assert "cut blocks of Q4_K apart" in caplog.text
    assert "rank's 128 columns" in rank_constraints(ANY, config, 2).obstacle(DOWN, q4_k, (96, 256))

    narrow = NativeModel(tiny.write(tmp_path / "n", intermediate_size=128, num_key_value_heads=2)).config
    with pytest.raises(InputError, match=r"64 columns .* block FP8"):
        check_cuts(narrow, {DOWN: Scheme.on("fp8_block")}, ranks=2)
