"""Gemma 2, and the text model of Gemma 3."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.families.common import common, read_windows
from qtool.models.fields import Fields, read_rope
from qtool.models.rope_spellings import with_scaling


def _gemma(fields: Fields, vocabulary: int, positions: int, period: int) -> DecoderConfig:
    """Every `period`-th layer sees the whole text."""
    sizes = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    }
    defaults = {"vocab_size": vocabulary, "tie_word_embeddings": True, **sizes}
    fields = Fields(
        {**defaults, **fields.values, "hidden_act": None}
    )  # an old field, which transformers ignores
    fields.get("hidden_activation", "", lambda v: v == "gelu_pytorch_tanh", "gelu_pytorch_tanh")
    config, bias = common(fields, positions, 4, 256), fields.flag("attention_bias")
    return replace(
        config,
        windows=read_windows(
            fields, fields.window(), [(index + 1) % period > 0 for index in range(config.layers)]
        ),
        qkv_bias=bias,
        output_bias=bias,
        attention_gain=(config.head_dim / fields.number("query_pre_attn_scalar", 256)) ** 0.5,
        embedding_gain=config.hidden**0.5,
        logit_cap=float(fields.number("final_logit_softcapping", 0)),
        norm_offset=1.0,
        post_norms=True,
        gate="geglu",
    )


def gemma2(fields: Fields) -> DecoderConfig:
    fields = Fields({"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0, **fields.values})
    cap = float(fields.number("attn_logit_softcapping", 0))
    return replace(_gemma(fields, 256000, 8192, 2), attention_cap=cap)


def gemma3_text(fields: Fields) -> DecoderConfig:
    fields.refuse("attn_logit_softcapping")
    both = fields.part("rope_parameters")
    whole = with_scaling(both.part("full_attention").values, fields.part("rope_scaling").values)
    flat = Fields({"rope_theta": 1e6, **fields.values, "rope_scaling": whole, "rope_parameters": None})
    config = _gemma(flat, 262208, 131072, fields.count("sliding_window_pattern", 6))
    base = Fields({"rope_theta": fields.number("rope_local_base_freq", 1e4)})
    local = read_rope(base, both.part("sliding_attention"), config.max_positions, config.head_dim)
    return replace(
        config, qk_norm=True, second_rope=local, rope_choices=tuple(int(w > 0) for w in config.windows)
    )
