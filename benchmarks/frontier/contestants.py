"""Who makes a quantized model, and the command that does it. Each runs at its defaults but for the format."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import environments
from workshop import Workshop

PEERS = Path(__file__).absolute().parents[1] / "quality"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Qtool:
    label: str
    quant: str
    is_gguf: bool
    maker = "qtool"

    def command(self, workshop: Workshop, output: Path) -> list:
        verb = "export" if self.is_gguf else "quantize"
        # The benchmark measures the KL itself, and wants a figure for a ruined model too.
        options = ["--device", "cpu", "--threads", str(workshop.threads), "--max-kl", "none", "-o", output]
        return [sys.executable, "-m", "qtool", verb, workshop.checkpoint, "--quant", self.quant, *options]


@dataclass(frozen=True)
class LlamaCpp:
    label: str
    is_gguf = True
    maker = "llama.cpp"

    def command(self, workshop: Workshop, output: Path) -> list:
        program = [workshop.programs / "llama-quantize", "--imatrix", workshop.importance_matrix]
        return [*program, workshop.float_gguf, output, self.label.upper(), str(workshop.threads)]


@dataclass(frozen=True)
class PythonPeer:
    maker: str
    label: str
    options: tuple[str, ...]
    is_gguf = False

    def command(self, workshop: Workshop, output: Path) -> list:
        python = environments.python(self.maker, workshop.work)
        script = PEERS / f"peer_{self.maker.replace('-', '_')}.py"
        return [python, script, workshop.checkpoint, workshop.calibration_tokens, output, *self.options]


Contestant = Qtool | LlamaCpp | PythonPeer


def _gguf(*names: str) -> list[Contestant]:
    return [each for name in names for each in (LlamaCpp(name), Qtool(name, name, is_gguf=True))]


def _fp4(name: str) -> list[Contestant]:
    peers = [
        PythonPeer("llm-compressor", f"{name}-{method}", ("--preset", name.upper(), "--method", method))
        for method in ("rtn", "gptq", "awq-gptq")
    ]
    return [*peers, Qtool(name, name, is_gguf=False)]


def _tuned(bits: int, auto_round_iters: int) -> list[Contestant]:
    spec = json.dumps({f"linear:int{bits}-gptq": {"groupsize": 32, "tune": True}})
    options = ("--bits", str(bits), "--iters", str(auto_round_iters))
    peer = PythonPeer("auto-round", f"int{bits}-{auto_round_iters}-steps", options)
    return [peer, Qtool(f"int{bits}-tune", spec, is_gguf=False)]


def by_model(auto_round_iters: int) -> dict[str, list[Contestant]]:
    small = [*_gguf("iq4_nl"), Qtool("desktop", "desktop", is_gguf=True)]
    small += [LlamaCpp("q4_k_m"), LlamaCpp("q5_k_m")]
    small += _fp4("nvfp4") + _fp4("mxfp4")
    small += _tuned(2, auto_round_iters) + _tuned(3, auto_round_iters)
    return {SMALL: small, EXPERTS: _gguf("q2_k", "q3_k_m", "q4_k_m")}
