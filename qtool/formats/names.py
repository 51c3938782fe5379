"""The names of the formats that `export` writes. The command line reads them, so this needs no torch."""

COMPILED = ("so", "pt2", "pte")
FILES = (*COMPILED, "gguf")
FORMATS = [*FILES, "compressed-tensors", "gptq", "awq", "modelopt", "mlx", "hf"]
"""Every format. A server's quantized format also has a line in `qtool.formats.codecs.CODECS`."""

# Only qtool can load a folder whose embedding is quantized, or that uses a grid of its own. Such a folder has
# this quant_method and this index in the place of the standard ones, so that other loaders refuse it at once.
PRIVATE_METHOD = "qtool"
PRIVATE_INDEX = "qtool.safetensors.index.json"
