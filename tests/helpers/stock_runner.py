"""ExecuTorch's own text runner."""

import json
import subprocess
import sys
import zipfile

STOCK = """
import json, sys
from executorch.extension.llm.custom_ops import custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
pieces, runner = [], TextLLMRunner(sys.argv[1], "tokenizer.json")
config = GenerationConfig(echo=False, max_new_tokens=int(sys.argv[3]), temperature=0)
runner.generate(sys.argv[2], config, pieces.append)
assert "qtool" not in sys.modules
open("answer.json", "w").write(json.dumps(pieces))
"""


def stock_runner(path, prompt, tokens, folder):
    """ExecuTorch's own, in a process of its own, with the tokenizer that the file carries."""
    zipfile.ZipFile(path).extract("tokenizer.json", folder)
    subprocess.run(
        [sys.executable, "-c", STOCK, path, prompt, str(tokens)], cwd=folder, check=True, capture_output=True
    )
    return "".join(json.loads((folder / "answer.json").read_text()))
