"""The table of methods. A new method is a line here, and a key in `qtool.spec.keys.KEYS` that names it."""

from qtool.quantize.methods import awq, gptq, hqq, rtn, smoothquant
from qtool.quantize.methods.interface import Method

METHODS: dict[str, Method] = {
    "rtn": rtn.METHOD,
    "gptq": gptq.METHOD,
    "awq": awq.METHOD,
    "hqq": hqq.METHOD,
    "smoothquant": smoothquant.METHOD,
}
