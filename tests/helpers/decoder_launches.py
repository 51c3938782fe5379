"""The launches of a real decoder, which bring in each new kernel or variant that generating comes to use."""

import importlib
import sys
from contextlib import contextmanager
from unittest.mock import patch

from qtool.kernels.gpu import optimizations
from qtool.runtime.replay.inputs import StepShape
from qtool.runtime.replay.recording import record_step, token_launches
from tests.helpers.paths import ROOT

_PROMPT_TOKENS = 512


def _from_script(name):
    with patch.object(sys, "path", [str(ROOT / "benchmarks/gpu"), *sys.path]):
        return importlib.import_module(name)


@contextmanager
def _block_of_llama(capability, switched_off):
    imagined = _from_script("imagined")
    config = _from_script("models").LLAMA_3_8B | {"num_hidden_layers": 1}
    with imagined.gpu(capability), optimizations.disabled(*switched_off):
        yield imagined.decoder(config)


def of_llama(capability, switched_off=(), *, longer_steps=False):
    """Return those of a token of Llama-3-8B, and perhaps those of a draft, of 16 slots and of a prompt."""
    with _block_of_llama(capability, switched_off) as decoder:
        launches = token_launches(decoder)
        if longer_steps:
            for shape in (StepShape(4), StepShape(16, sequences=16), StepShape(_PROMPT_TOKENS)):
                cache = decoder.new_cache(shape.sequences)
                launches += record_step(decoder, cache, shape, samples=True).launches
    return launches
