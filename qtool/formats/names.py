"""What `export` writes, by name. No torch."""

COMPILED = ("so", "pt2", "pte")
FILES = (*COMPILED, "gguf")
CODECS = ("compressed-tensors", "gptq", "awq", "modelopt")  # each is the module of its name in this package
FORMATS = (*FILES, *CODECS, "hf")
