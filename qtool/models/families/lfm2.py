"""LFM2: a gated short convolution in most blocks, and attention in the others."""

import math
from dataclasses import dataclass, replace

from qtool.models.branch import Branch, Norm
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import MOST_TAPS, blocks_of_type, common
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers import Mixer, ShortConvolution
from qtool.models.structure import attention_of, mlp_of, stream_norm


@dataclass(frozen=True, kw_only=True)
class _Block:
    recurrent: tuple[bool, ...]
    """Whether each block has the convolution."""
    taps: int
    bias: bool

    def __call__(self, config: DecoderConfig, index: int) -> list[Branch]:
        block = f"model.layers.{index}"
        norm = stream_norm(config, f"{block}.operator_norm")
        mixer: Mixer
        if self.recurrent[index]:
            mixer = ShortConvolution(
                name=f"{block}.conv",
                block=index,
                hidden=config.hidden,
                input_norm=norm,
                taps=self.taps,
                bias=self.bias,
            )
        else:
            q_norm = Norm(f"{block}.self_attn.q_layernorm", config.head_dim, eps=config.eps)
            k_norm = Norm(f"{block}.self_attn.k_layernorm", config.head_dim, eps=config.eps)
            mixer = attention_of(config, index, norm, q_norm=q_norm, k_norm=k_norm, output_name="out_proj")
        mlp_norm = stream_norm(config, f"{block}.ffn_norm")
        mlp = mlp_of(config, index, mlp_norm, name=f"{block}.feed_forward", linear_names=("w1", "w3", "w2"))
        return [Branch(norm, mixer), Branch(mlp_norm, mlp)]


def _mlp_width(settings: ConfigReader) -> int:
    """The stated width may be that of an MLP without a gate, which Llama's rule then scales and rounds up."""
    width = settings.count("block_ff_dim", settings.count("intermediate_size", 12288))
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return width
    scaled = int(settings.number("block_ffn_dim_multiplier", 1.0) * int(2 * width / 3))
    multiple = settings.count("block_multiple_of", 256)
    return multiple * math.ceil(scaled / multiple)


def lfm2(settings: ConfigReader) -> DecoderConfig:
    as_llama = settings.with_defaults(rope_theta=1e6).with_values(
        hidden_act=None,
        intermediate_size=_mlp_width(settings),
        rms_norm_eps=settings.number("norm_eps", 1e-5),
        tie_word_embeddings=settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True)),
    )
    config = common(as_llama, default_positions=128000, default_kv_heads=8)
    blocks = range(config.layers)
    attending = settings.get("full_attn_idxs", list[int], wanted="a list of layers' indices", default=blocks)
    block = _Block(
        recurrent=blocks_of_type(settings, "conv", [index not in attending for index in blocks]),
        taps=settings.count("conv_L_cache", 3, least=2, most=MOST_TAPS),
        bias=settings.flag("conv_bias"),
    )
    return replace(config, qk_norm=True, final_norm="model.embedding_norm", block=block)


LFM2 = ViewedFamily(lfm2, "Lfm2ForCausalLM")
