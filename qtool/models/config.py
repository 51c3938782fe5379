"""DecoderConfig: all that a decoder needs to know, whatever its family. No torch."""

from dataclasses import dataclass
from typing import Literal

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"


@dataclass(frozen=True)
class Rope:
    """Rotary positions, with transformers' names for the ways to stretch them."""

    theta: float
    type: str = "default"
    factor: float = 1.0
    original_length: int = 0
    low: float = 0.0  # turns over the original length below which a frequency is fully stretched
    high: float = 0.0  # and above which it is left alone
    truncate: bool = True
    attention_factor: float = 1.0
    width: int | None = None  # the part of a head that turns, if not all of it
    short: tuple[float, ...] = ()  # LongRoPE's factor for each frequency, up to the original length
    long: tuple[float, ...] = ()  # and for a longer cache


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    max_positions: int
    tied: bool
    windows: tuple[int, ...]  # for each layer; 0 is no window
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    second_rope: Rope | None = None
    rope_choices: tuple[int, ...] = ()  # for each layer, 1 if it has the second
    attention_gain: float = 1.0  # of the scores, beyond head_dim ** -0.5
    attention_cap: float = 0.0
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float = 0.0
    norm_offset: float = 0.0  # added to each norm's stored weight
    post_norms: bool = False
    gate: Literal["swiglu", "geglu"] = "swiglu"
    stacked: bool = False  # whether the checkpoint holds q, k and v as one tensor, and gate and up
