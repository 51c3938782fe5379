"""Making a config.json from the params.json of Meta or torchchat."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationError

from qtool.checkpoint.tensor_names import EMBEDDING, HEAD
from qtool.errors import InputError
from qtool.formats.stored import Stored

# The tensors' shapes say the same as these keys do, or else they change no logit.
_IGNORED_KEYS = (
    "vocab_size",
    "multiple_of",
    "ffn_dim_multiplier",
    "hidden_dim",
    "max_batch_size",
    "dropout",
    "use_tiktoken",
    "use_tokenizers",
    "model_type",
    "transformer_args_name",
)
# Meta's params.json says only that RoPE is scaled. Each release has its factor, found by (dim, n_layers).
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0, (4096, 32): 8.0, (8192, 80): 8.0, (16384, 126): 8.0}
_LLAMA2_CONTEXT = 4096
_LLAMA3_CONTEXT = 8192
_SCALED_ROPE_CONTEXT = 131072
_LLAMA3_VOCABULARY = 128000

# A field's description finishes the sentence "Set it to ...".
_WHOLE_NUMBER = Field(description="a whole number from 1")
_Positive = Annotated[StrictInt, Field(gt=0)]
_Count = Annotated[_Positive | None, _WHOLE_NUMBER]
_HeadCount = Annotated[_Positive | Literal[-1] | None, _WHOLE_NUMBER]  # With -1, there is one for each query.
_Number = Annotated[StrictInt | StrictFloat | None, Field(ge=1e-20, le=1e20, description="a positive number")]


class _Params(BaseModel):
    """params.json. Where fields mean the same, the first is Meta's name and the others are torchchat's."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    dim: Annotated[_Positive, _WHOLE_NUMBER]
    n_heads: Annotated[_Positive, _WHOLE_NUMBER]
    n_layers: Annotated[_Positive, _WHOLE_NUMBER]
    head_dim: _Count = None
    norm_eps: _Number = 1e-5
    sliding_window: Any = None  # The family checks it, as it does config.json's.

    n_kv_heads: _HeadCount = None
    n_local_heads: _HeadCount = None

    max_seq_len: _Count = None
    max_seq_length: _Count = None
    block_size: _Count = None

    rope_theta: _Number = None
    rope_base: _Number = None

    use_scaled_rope: Annotated[Literal[True, False, 1, 0], Field(description="true or false")] = False
    rope_scale_factor: _Number = None
    rope_scaling: Annotated[dict[str, Any] | None, Field(description="an object")] = None


def are_params(values: Mapping[str, Any]) -> bool:
    """Return whether these are the fields of a params.json, and not of a config.json."""
    return "dim" in values and "hidden_size" not in values


def config_from(values: Mapping[str, Any], tensors: Mapping[str, Stored], source: object) -> dict[str, Any]:
    """Return config.json's fields. `tensors` have Hugging Face's names, and `source` is for messages."""
    params = _parse(values, source)
    embedding = tensors.get(EMBEDDING)
    gate = tensors.get("model.layers.0.mlp.gate_proj.weight")
    if not embedding or not gate or len(embedding.shape) != 2 or len(gate.shape) != 2:
        raise InputError(
            f"The weights beside {source} lack the embedding or the first block. Download them again."
        )
    vocab_size = embedding.shape[0]
    is_mistral = params.sliding_window is not None
    kv_heads = params.n_kv_heads or params.n_local_heads
    config: dict[str, Any] = {
        "model_type": "mistral" if is_mistral else "llama",
        "architectures": ["MistralForCausalLM" if is_mistral else "LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": params.dim,
        "intermediate_size": gate.shape[0],
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_heads if kv_heads in (None, -1) else kv_heads,
        "head_dim": params.head_dim or params.dim // params.n_heads,
        "rms_norm_eps": params.norm_eps,
        "rope_theta": params.rope_theta or params.rope_base or 10000.0,
        "tie_word_embeddings": _is_tied(embedding, tensors.get(HEAD)),
    }
    if is_mistral:
        config["sliding_window"] = params.sliding_window
    if params.use_scaled_rope or params.rope_scaling:
        config["rope_scaling"] = _rope_scaling(params, source)
        usual_context = _SCALED_ROPE_CONTEXT
    elif vocab_size >= _LLAMA3_VOCABULARY:
        usual_context = _LLAMA3_CONTEXT
    else:
        usual_context = _LLAMA2_CONTEXT
    stated_context = params.max_seq_len or params.max_seq_length or params.block_size
    config["max_position_embeddings"] = stated_context or usual_context
    return config


def _parse(values: Mapping[str, Any], source: object) -> _Params:
    given = {key: value for key, value in values.items() if key not in _IGNORED_KEYS and value is not None}
    try:
        params = _Params.model_validate(given)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        if key not in _Params.model_fields:  # A pickle's keys need not be strings.
            raise _unsupported(key, source) from None
        wanted = _Params.model_fields[key].description
        raise InputError(f"{key} in {source} is {given.get(key)!r:.40}. Set it to {wanted}.") from None
    for key, value in (params.model_extra or {}).items():
        if value:
            raise _unsupported(key, source)
    return params


def _unsupported(key: object, source: object) -> InputError:
    return InputError(f"{source} sets {key}, which qtool cannot run. Use the Hugging Face checkpoint.")


def _is_tied(embedding: Stored, head: Stored | None) -> bool:
    """Meta stores a tied head as a copy of the embedding, which the first rows are enough to show."""
    first_rows = slice(4)
    return head is None or head.read(rows=first_rows).equal(embedding.read(rows=first_rows))


def _rope_scaling(params: _Params, source: object) -> dict[str, Any]:
    scaling = {
        "rope_type": "llama3",
        "factor": params.rope_scale_factor or _ROPE_FACTORS.get((params.dim, params.n_layers)),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
        **(params.rope_scaling or {}),
    }
    if scaling["factor"] is None:
        raise InputError(
            f"{source} scales RoPE without saying by how much, and no Llama release has these sizes. "
            "Add rope_scale_factor to it: 8 for a model made from Llama 3.1 or 3.3, and 32 for one "
            "from Llama 3.2 1B or 3B."
        )
    return scaling
