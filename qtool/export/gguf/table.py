"""llama.cpp's architectures, each with what its code fixes that a config.json can vary.

The rest of this package goes by a model's mixers, and asks here only where architectures differ. Tensors go
by the names of the gguf package's `MODEL_TENSOR`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from qtool.errors import InputError
from qtool.models.config import DecoderConfig
from qtool.models.linears import Role


class Windows(Enum):
    """Which blocks llama.cpp can give a sliding window."""

    NONE = auto()
    """None. The file's context is then cut to the window."""
    PERIODIC = auto()
    """All but the last of every so many."""
    ANY = auto()


@dataclass(frozen=True)
class Architecture:
    name: str
    renames: Mapping[str, str] = field(default_factory=dict)
    """The tensors that it calls otherwise than most architectures do."""
    interleaved_rope: bool = False
    """Whether it turns neighbouring channels where transformers does not, so q's and k's rows must move."""
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    yarn_scale: bool = False
    """Whether the file may state YaRN's attention factor. Otherwise it is 1 + 0.1 ln(factor)."""
    rounds_yarn: bool = False
    """Whether a YaRN without `truncate` is let through with a warning, since every published model has it."""
    biases: tuple[Role, ...] = ()
    """The linears to which it adds a bias. It would refuse or ignore any other."""
    square_attention: bool = False
    """Whether the heads together must be as wide as the residual stream."""
    ties: bool = True
    """Whether it uses the embedding where the file has no head."""
    windows: Windows = Windows.NONE
    window_period: int = 0
    """The period of its windows, if the file does not state that."""
    needs_window: bool = False
    """Whether some block must have one."""
    layers_of_27b: int = 0
    """A Gemma 27B, which is known by its depth, scales attention by (hidden / heads) ** -0.5."""
    multipliers: bool = False
    """Whether it has Granite's four multipliers."""
    experts: bool = False
    stated_routing: bool = False
    """Whether the file says how experts are chosen, and how many of the first blocks have none.

    Otherwise every block has them, and the chosen ones' softmax gates add up to one.
    """
    global_scales: bool = False
    """Whether it multiplies each of a block's products by the weight's `.scale`, as NVFP4 needs.

    Recent builds do that in every architecture, but earlier ones load the tensors and ignore some.
    """
    own_blocks: bool = False
    """Whether its family has other blocks than `transformer_block`'s."""


_QKV = (Role.QUERY, Role.KEY, Role.VALUE)
_ALL_LINEARS = (*_QKV, Role.ATTENTION_OUTPUT, Role.GATE, Role.UP, Role.DOWN)
_WITH_LLAMA3 = ("default", "linear", "yarn", "llama3")
_MLP_NORM_AFTER_ATTENTION = {"FFN_NORM": "ATTN_POST_NORM"}

_LLAMA = Architecture(
    "llama", interleaved_rope=True, rope_types=_WITH_LLAMA3, biases=_ALL_LINEARS, global_scales=True
)
_GRANITE = replace(_LLAMA, name="granite", multipliers=True, global_scales=False)
_GEMMA4 = Architecture(
    "gemma4",
    rope_types=("default", "linear", "proportional"),
    windows=Windows.ANY,
    needs_window=True,
    own_blocks=True,
)
_QWEN35 = Architecture("qwen35", renames=_MLP_NORM_AFTER_ATTENTION, global_scales=True, own_blocks=True)

ARCHITECTURES = {
    "gemma2": Architecture("gemma2", windows=Windows.PERIODIC, window_period=2, layers_of_27b=46),
    "gemma3_text": Architecture("gemma3", windows=Windows.PERIODIC, window_period=6, layers_of_27b=62),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4": Architecture("glm4", biases=_QKV, own_blocks=True),
    "glm4_moe": Architecture(
        "glm4moe",
        renames=_MLP_NORM_AFTER_ATTENTION,
        biases=_QKV,
        experts=True,
        stated_routing=True,
        own_blocks=True,
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        renames=_MLP_NORM_AFTER_ATTENTION,
        biases=(*_ALL_LINEARS, Role.ROUTER),
        rounds_yarn=True,
        ties=False,
        windows=Windows.PERIODIC,
        needs_window=True,
        experts=True,
        own_blocks=True,
    ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe", experts=True, own_blocks=True),
    "lfm2": Architecture(
        "lfm2", renames={"OUTPUT_NORM": "TOKEN_EMBD_NORM"}, square_attention=True, own_blocks=True
    ),
    "llama": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": replace(_LLAMA, name="mistral3", global_scales=False, yarn_scale=True, own_blocks=True),
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, experts=True, own_blocks=True),
    "olmo3": Architecture(
        "olmo2", yarn_scale=True, square_attention=True, ties=False, windows=Windows.PERIODIC, own_blocks=True
    ),
    "phi3": Architecture("phi3", rope_types=("default", "linear", "yarn", "longrope"), square_attention=True),
    "qwen2": Architecture("qwen2", biases=_QKV, square_attention=True),
    "qwen3": Architecture("qwen3", global_scales=True),
    "qwen3_5_moe_text": replace(_QWEN35, name="qwen35moe", experts=True),
    "qwen3_5_text": _QWEN35,
    "qwen3_moe": Architecture("qwen3moe", experts=True, global_scales=True, own_blocks=True),
    "smollm3": Architecture("smollm3", interleaved_rope=True),
}
"""The architecture for each `model_type`."""


def architecture_of(config: DecoderConfig) -> Architecture:
    if config.family not in ARCHITECTURES:
        raise InputError(f"qtool writes no GGUF of a {config.family} model. Export another format.")
    return ARCHITECTURES[config.family]
