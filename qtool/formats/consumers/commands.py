"""The shell command that serves an output with each consumer."""

import re
import shlex
from pathlib import Path

from qtool.formats.consumers.support import Consumer

# ExecuTorch has no command line for language models, so its runner is called from Python.
_EXECUTORCH_SCRIPT = (
    "import sys, tempfile, zipfile; "
    "from executorch.extension.llm.custom_ops import custom_ops; "
    "from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner; "
    "files = zipfile.ZipFile(sys.argv[1]); "
    'name = min({"tokenizer.json", "tokenizer.model"} & set(files.namelist())); '
    "runner = TextLLMRunner(sys.argv[1], files.extract(name, tempfile.mkdtemp())); "
    "runner.generate(sys.argv[2], GenerationConfig(max_new_tokens=30))"
)


def _argument(path: Path) -> str:
    """Return the path in a form that no program takes for an option or for a model on the Hub."""
    return str(path) if path.is_absolute() else f"./{path}"


def _ollama(path: Path) -> str:
    """Ollama first imports the file, through a Modelfile that names it."""
    name = re.sub(r"[^a-z0-9_.-]+", "-", path.stem.lower())[:80].strip("_.-") or "model"
    modelfile = _argument(path.with_name(f"{path.name}.Modelfile"))
    write = shlex.join(["printf", 'FROM "./%s"\\n', path.name])
    create = shlex.join(["ollama", "create", name, "-f", modelfile])
    return f"{write} > {shlex.quote(modelfile)} && {create} && {shlex.join(['ollama', 'run', name])}"


def serve_command(
    consumer: Consumer, path: Path, ranks: int = 1, *, bfloat16: bool = False, own_code: bool = False
) -> str:
    """Return one line for a POSIX shell, which serves the output at `path` on `ranks` devices.

    With `bfloat16`, a consumer that would choose float16 by itself is told not to. With `own_code`, it is
    allowed to run the model's own code.
    """
    if consumer.name == "ollama":
        return _ollama(path)
    model = _argument(path)
    commands = {
        "vllm": ["vllm", "serve", model],
        "sglang": ["python", "-m", "sglang.launch_server", "--model-path", model],
        "tgi": ["text-generation-launcher", "--hostname", "127.0.0.1", "--model-id", model],
        "tensorrt-llm": ["trtllm-serve", model],
        "transformers": ["transformers", "serve", model],
        "llama.cpp": ["llama-server", "-m", model],
        "mlx": ["mlx_lm.server", "--model", model],
        "executorch": ["python", "-c", _EXECUTORCH_SCRIPT, model, "Once upon a time"],
    }
    words = commands[consumer.name]
    if ranks > 1 and consumer.rank_flag:
        words += [consumer.rank_flag, str(ranks)]
    if bfloat16:
        words += consumer.bfloat16_option
    if own_code:
        words.append("--trust_remote_code" if consumer.name == "tensorrt-llm" else "--trust-remote-code")
    return shlex.join(words)
