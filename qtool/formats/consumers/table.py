"""What each consumer can run."""

from qtool.formats.consumers.support import Consumer, Support

_FOLDERS = dict.fromkeys(("compressed-tensors", "gptq", "awq", "hf"), Support())

CONSUMERS = {
    consumer.name: consumer
    for consumer in (
        Consumer("vllm", "vLLM", _FOLDERS | {"modelopt": Support()}),
        Consumer("sglang", "SGLang", _FOLDERS | {"modelopt": Support()}),
        Consumer("tgi", "TGI", _FOLDERS),
        Consumer("tensorrt-llm", "TensorRT-LLM", {"modelopt": Support(), "hf": Support()}),
        Consumer("transformers", "transformers", _FOLDERS),
        Consumer("llama.cpp", "llama.cpp", {"gguf": Support()}),
        Consumer("ollama", "Ollama", {"gguf": Support()}),
        Consumer("executorch", "ExecuTorch", {"pte": Support()}),
    )
}
UNWRITTEN = {"mlx": "MLX"}
"""Consumers whose format qtool does not write yet."""

NAMES = (*CONSUMERS, *UNWRITTEN)

_DEFAULTS = {
    "compressed-tensors": "vllm",
    "gptq": "vllm",
    "awq": "vllm",
    "modelopt": "tensorrt-llm",
    "hf": "transformers",
    "gguf": "llama.cpp",
    "pte": "executorch",
}


def readers_of(format: str) -> list[Consumer]:
    """The consumers of a format, with its default one first. Only qtool runs a .so or a .pt2."""
    readers = [consumer for consumer in CONSUMERS.values() if format in consumer.formats]
    return sorted(readers, key=lambda consumer: consumer.name != _DEFAULTS[format])
