"""What `export` writes, by name. No torch."""

COMPILED = ("so", "pt2", "pte")
FILES = (*COMPILED, "gguf")
CODECS = ("compressed-tensors", "gptq", "awq", "modelopt")  # each is the module of its name in this package
FORMATS = (*FILES, *CODECS, "hf")

# transformers cannot load a folder whose embedding is quantized. Such a folder gets this quant_method and
# this index in the place of the standard ones, so that other loaders refuse it at once.
PRIVATE_METHOD = "qtool"
PRIVATE_INDEX = "qtool.safetensors.index.json"
