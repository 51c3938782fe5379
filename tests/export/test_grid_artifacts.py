"""A model that mixes every grid, as llama.cpp's files mix some, in an artifact that is really compiled."""

import pytest
import torch

from qtool import api
from qtool.export.exporters import exporter_for
from qtool.export.sizes import OutputDescription
from qtool.kernels import Backend
from qtool.kernels.cpu import cpu_kernel
from qtool.kernels.gpu import triton_kernel
from qtool.models.decoder import Decoder
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.native import NativeModel
from qtool.runtime.loading import open_model
from qtool.spec import Scheme
from tests.helpers import families, tiny
from tests.helpers.kernel_cases import CPU
from tests.helpers.matrices import random_weight

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
KEYS = {
    "0.self_attn.q_proj": "q2_k",
    "0.self_attn.k_proj": "q3_k",
    "0.self_attn.v_proj": "q6_k",
    "0.self_attn.o_proj": "q5_k",
    "0.*.gate_proj": "iq4_xs",
    "0.*.up_proj": "q4_k",
    "0.*.down_proj": "affine3",
    "1.self_attn.q_proj": "fp8-block",
    "1.self_attn.o_proj": "affine8",
    "1.*.down_proj": "mxfp4",
}
RTN = {"method": "rtn"}
SPEC = {
    "linear:iq4_nl": RTN,
    "embedding": {"grid": "q6_k"},
    "overrides": [
        {"match": "*.1.self_attn.v_proj", "use": {"linear:int5": {"groupsize": 32}}},
        {"match": "*.1.self_attn.k_proj", "use": {"linear:nvfp4": RTN | {"activations": "float"}}},
        *({"match": f"*.{module}", "use": {f"linear:{key}": RTN}} for module, key in KEYS.items()),
    ],
}


@pytest.mark.slow
def test_mixed_grids_stay_in_the_fused_decoder(tmp_path):
    source = tiny.write(tmp_path / "tiny", **SIZES)
    folder = api.quantize(source, SPEC, tmp_path / "quantized", max_kl=None).path
    model = NativeModel(folder)
    assert len({scheme.type for scheme in model.schemes.values()}) == 12
    backend = Backend(CPU, torch.float32)
    assert isinstance(Decoder(model, backend, 64, fuse_branches=True).branches, FusedCpuDecoder)
    assert not backend.fallbacks
    assert tiny.kl(tiny.logits(folder), tiny.logits(folder, own_kernels=True)) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("family, format", [("llama", "pt2"), ("granitemoe", "so")])
def test_an_artifact_of_mixed_grids_is_as_close_and_as_large_as_foretold(tmp_path, family, format):
    write = families.write if family in families.NAMES else tiny.write
    source = write(tmp_path / "tiny", family, **SIZES)
    options = {"quant": SPEC, "output": tmp_path / f"tiny.{format}", "max_seq_length": 64, "max_kl": None}
    planned = api.export(source, **options, dry_run=True)
    written = api.export(source, **options)
    assert not any("slower" in warning for warning in written.warnings)
    assert written.verification["distance_same_kernels"] == 0
    assert written.verification["distance_plain_torch"] < 0.05
    assert written.size_bytes == pytest.approx(planned.estimated_bytes, rel=0.1)

    found = torch.cat(list(open_model(written.path).load(64).every_logit(tiny.IDS)))
    assert tiny.kl(families.logits(source), found) == pytest.approx(written.verification["kl"], rel=0.5)


def test_a_gpus_estimate_counts_the_padding_of_its_layout(tmp_path):
    model = NativeModel(tiny.write(tmp_path / "tiny", hidden_size=96, intermediate_size=160))
    schemes = dict.fromkeys(model.outline.matrix_shapes, Scheme(bits=3, groupsize=32))
    contents = OutputDescription(model, schemes, tied=False, scale_dtype=torch.float16)
    on_cpu = exporter_for("so")
    on_gpu = on_cpu.for_device(torch.device("cuda"))

    def packed_bytes(kernel):
        weights = [
            random_weight(schemes[module], *shape) for module, shape in model.outline.matrix_shapes.items()
        ]
        fields = [field for weight in weights for field in vars(kernel.pack(weight)).values()]
        return sum(field.nbytes for field in fields if isinstance(field, torch.Tensor))

    more = packed_bytes(triton_kernel) - packed_bytes(cpu_kernel)
    assert on_gpu.size(contents) - on_cpu.size(contents) == pytest.approx(more, rel=0.01)
