"""The table of what `quantize` and `export` write."""

from qtool.export.compiled import Compiled, Pte
from qtool.export.executorch.limits import CONSTRAINTS as PTE_LIMITS
from qtool.export.folders import Folder
from qtool.export.gguf.file import Gguf
from qtool.formats import gguf
from qtool.formats.codecs import CODECS

CHECKPOINT = Folder("compressed-tensors", is_checkpoint=True)  # This is what `quantize` writes.
TARGETS = {
    target.name: target
    for target in (
        Compiled("so"),
        Compiled("pt2"),
        Pte("pte", PTE_LIMITS),
        Gguf("gguf", gguf.CONSTRAINTS),
        *(Folder(name, codec.CONSTRAINTS) for name, codec in CODECS.items()),
        Folder("hf"),
    )
}
