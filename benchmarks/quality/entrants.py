"""Who competes, and the command that runs each."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import environments

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Qtool:
    spec: str
    calibrated: bool = True  # on the benchmark's tokens

    def command(self, model: str, tokens: Path, output: Path, work: Path, threads: int) -> list:
        command = [sys.executable, "-m", "qtool", "quantize", model, "--quant", self.spec, "-o", output]
        command += ["--device", "cpu", "--threads", str(threads), "--json"]
        return [*command, "--calibration", tokens] if self.calibrated else command

    def facts(self, stdout: str) -> dict:
        result = json.loads(stdout)
        manifest = result["manifest"]
        calibration = manifest.get("calibration") or {}
        corpus = ", shipped corpus" if calibration and not self.calibrated else ""
        return {
            "version": f"qtool {manifest['versions']['qtool']}",
            "settings": f"`{self.spec}`{corpus}",
            "calibration_tokens": calibration.get("tokens", 0),
            "folder": result["path"],
            "manifest": manifest,
        }


@dataclass(frozen=True)
class Peer:
    environment: str
    script: str
    options: list[str]

    def command(self, model: str, tokens: Path, output: Path, work: Path, threads: int) -> list:
        python = environments.python(self.environment, work)
        return [python, HERE / self.script, model, tokens, output, *self.options]

    def facts(self, stdout: str) -> dict:
        return json.loads(stdout.splitlines()[-1])


Entrant = Qtool | Peer


def standard(sequences: int, auto_round_options: list[str]) -> dict[str, Entrant]:
    def spec(key: str, **options: object) -> str:
        return json.dumps({f"linear:{key}": {"groupsize": 32, **options}})

    return {
        "qtool-rtn": Qtool(spec("int4"), calibrated=False),
        "qtool-hqq": Qtool(spec("hqq"), calibrated=False),
        "qtool-gptq": Qtool(spec("int4-gptq", calibration_limit=sequences)),
        "qtool-awq": Qtool(spec("int4-awq", calibration_limit=sequences)),
        "qtool-gptq-corpus": Qtool(spec("int4-gptq"), calibrated=False),
        "llm-compressor-gptq": Peer(
            "llm-compressor", "peer_llm_compressor.py", ["--method", "gptq", "--preset", "W4A16"]
        ),
        "llm-compressor-awq": Peer(
            "llm-compressor", "peer_llm_compressor.py", ["--method", "awq", "--preset", "W4A16_ASYM"]
        ),
        "auto-round": Peer("auto-round", "peer_auto_round.py", auto_round_options),
    }
