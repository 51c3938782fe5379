"""The exporter of each format that `quantize` and `export` write."""

from qtool.export.compiled import Compiled, Pte
from qtool.export.executorch.constraints import CONSTRAINTS as PTE_CONSTRAINTS
from qtool.export.exporter import Exporter
from qtool.export.folders import Folder
from qtool.export.gguf.file import Gguf
from qtool.export.mlx.folder import Mlx
from qtool.formats import gguf, mlx
from qtool.formats.codecs import CODECS
from qtool.kernels.cpu import cpu_kernel
from qtool.spec.constraints import FormatConstraints

# This is qtool's own folder, which `quantize` writes. It is normally a compressed-tensors checkpoint.
CHECKPOINT = Folder("compressed-tensors", is_checkpoint=True)

_COMPILED_CONSTRAINTS = FormatConstraints(name="A compiled file", grids=cpu_kernel.GRIDS)

_WITHOUT_CODEC: dict[str, Exporter] = {
    "so": Compiled("so", _COMPILED_CONSTRAINTS),
    "pt2": Compiled("pt2", _COMPILED_CONSTRAINTS),
    "pte": Pte("pte", PTE_CONSTRAINTS),
    "gguf": Gguf("gguf", gguf.CONSTRAINTS),
    "mlx": Mlx("mlx", mlx.CONSTRAINTS),
    "hf": Folder("hf"),
}


def exporter_for(format: str) -> Exporter:
    """Return the exporter of a format in `qtool.formats.names.FORMATS`."""
    if format in CODECS:
        return Folder(format, CODECS[format].CONSTRAINTS)
    return _WITHOUT_CODEC[format]
