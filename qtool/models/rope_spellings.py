"""The two ways in which config.json spells its rotary settings.

transformers 4 reads `rope_theta` and `rope_scaling`. Version 5 writes both into `rope_parameters`, and still
lets a `rope_scaling` block replace that whole object.
"""

from collections.abc import Mapping
from typing import Any

from qtool.models.config import DecoderConfig, Rope

_UNSCALED = ("rope_theta", "partial_rotary_factor")  # Version 4 has these at the top of the config.


def reconciled(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config so that a `rope_scaling` block that was pasted in changes nothing but the scaling."""
    found = dict(values)
    parameters = values.get("rope_parameters")
    if values.get("rope_scaling") and isinstance(parameters, dict):
        for key in _UNSCALED:
            if values.get(key) is None and key in parameters:
                found[key] = parameters[key]
    return found


def with_scaling(parameters: Mapping[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a `rope_scaling` block over rotary settings. The block may call its kind `type`."""
    merged = {**parameters, **scaling}
    kind = scaling.get("rope_type") or scaling.get("type")
    if kind:
        merged["rope_type"] = kind
    return merged


def both_spellings(values: Mapping[str, Any], config: DecoderConfig) -> dict[str, Any]:
    """Return the entries from which either version of transformers gets the rotary settings of `config`."""
    values = reconciled(values)
    if config.family == "gemma3_text":
        return _by_layer_type(values, config)
    stated = values.get("rope_scaling") or values.get("rope_parameters") or {}
    parameters = _parameters(stated, config.rope)
    found: dict[str, Any] = {"rope_theta": config.rope.theta, "rope_scaling": _scaling(parameters)}
    if config.rope.width is not None:
        share = stated.get("partial_rotary_factor") or values["partial_rotary_factor"]
        found["partial_rotary_factor"] = share
        parameters["partial_rotary_factor"] = share
    if config.family == "phi3" and config.rope.type == "longrope":
        # Version 4 allows Phi's block no keys but its type and its two lists of factors.
        found["original_max_position_embeddings"] = config.rope.original_length
        found["rope_scaling"]["type"] = "longrope"
        del found["rope_scaling"]["rope_type"]
        del found["rope_scaling"]["original_max_position_embeddings"]
    return found | {"rope_parameters": parameters}


def _by_layer_type(values: Mapping[str, Any], config: DecoderConfig) -> dict[str, Any]:
    """Gemma 3 has one setting for the blocks that see the whole text, and one for those with a window."""
    assert config.second_rope is not None
    stated = values.get("rope_parameters") or {}
    full = with_scaling(stated.get("full_attention") or {}, values.get("rope_scaling") or {})
    parameters = {
        "full_attention": _parameters(full, config.rope),
        "sliding_attention": _parameters(stated.get("sliding_attention") or {}, config.second_rope),
    }
    found = {
        "rope_theta": config.rope.theta,
        "rope_local_base_freq": config.second_rope.theta,
        "rope_scaling": _scaling(parameters["full_attention"]),
        "rope_parameters": parameters,
    }
    # Before 4.53, transformers reads this period in the place of layer_types.
    slides = [window > 0 for window in config.windows]
    period = [*slides, False].index(False) + 1
    if slides == [(index + 1) % period > 0 for index in range(config.layers)]:
        found["sliding_window_pattern"] = period
    return found


def _parameters(stated: Mapping[str, Any], rope: Rope) -> dict[str, Any]:
    """Return version 5's object, with the defaults that the versions disagree on written out."""
    kind = stated.get("rope_type") or stated.get("type")
    parameters = dict(stated)
    parameters["rope_type"] = "dynamic" if kind == "dynamic" else rope.type
    if "type" in parameters:
        parameters["type"] = parameters["rope_type"]
    parameters["rope_theta"] = rope.theta
    if rope.original_length:
        parameters["original_max_position_embeddings"] = rope.original_length
    return parameters


def _scaling(parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return version 4's block, which is null where positions are not stretched."""
    if parameters["rope_type"] == "default":
        return None
    return {key: value for key, value in parameters.items() if key not in _UNSCALED}
