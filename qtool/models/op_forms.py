"""The forms in which a model uses the ops. A backend is self-tested in each before it runs that model."""

from qtool.kernels.selftest import AttentionForm
from qtool.kernels.selftest_features import (
    ClampedGateForm,
    ConvolutionForm,
    DeltaNetForm,
    ExtrasForm,
    Form,
    RoutingForm,
)
from qtool.models.branch import Branch
from qtool.models.config import DecoderConfig
from qtool.models.mixers import Attention, Experts, GatedDeltaNet, Mixer, ShortConvolution
from qtool.models.mixers.experts_parameters import routing_of
from qtool.models.native import NativeModel
from qtool.models.standard import has_unknown_mixer
from qtool.models.structure import all_branches


def usual_attention_form(model: NativeModel, *, self_contained: bool) -> AttentionForm:
    """Return the form of the model's attention, leaving out its extras."""
    config = model.config
    attentions = [branch.mixer for branch in all_branches(config) if isinstance(branch.mixer, Attention)]
    rescales = config.embedding_scale != 1 or config.logit_scale != 1
    reorders = any(scheme.ordered for scheme in model.checkpoint.schemes.values())
    return AttentionForm(
        heads_per_kv_head=config.heads // config.kv_heads,
        dim=config.head_dim,
        norms=any(attention.k_norm for attention in attentions),
        window=any(attention.window for attention in attentions),
        fp8=model.checkpoint.fp8_cache,
        softcap=config.attention_softcap,
        needs_extra_ops=rescales or reorders or any(map(_needs_extra_ops, all_branches(config))),
        bias=any(attention.qkv_bias for attention in attentions),
        # An artifact has one sequence, and sequences that differ in LongRoPE's factors attend one by one.
        lone_sequences=self_contained or config.rope.type == "longrope",
    )


def _needs_extra_ops(branch: Branch) -> bool:
    """Tell whether a branch may call `add`, `rescale` or `join`. A model with GeGLU always rescales."""
    changes_output = branch.post_norm or branch.residual_scale != 1 or branch.mixer.output_group is None
    joins = isinstance(branch.mixer, GatedDeltaNet)  # Its smallest linears stay float beside quantized ones.
    return bool(changes_output or branch.stream_scale or joins or has_unknown_mixer(branch))


def feature_forms(config: DecoderConfig, usual: AttentionForm) -> list[Form]:
    """Return, once each, the forms that the usual attention's test does not cover."""
    forms = [form for branch in all_branches(config) for form in _forms_of(branch.mixer, usual)]
    return list(dict.fromkeys(forms))


def _forms_of(mixer: Mixer, usual: AttentionForm) -> list[Form]:
    match mixer:
        case Attention():
            form = _extras_form(mixer, usual)
            is_usual = (form.heads_per_kv_head, form.dim) == (usual.heads_per_kv_head, usual.dim)
            return [] if is_usual and not form.features() else [form]
        case Experts():
            routing = RoutingForm(
                experts=mixer.count,
                routing=routing_of(mixer),
                choice_bias=bool(mixer.router.choice_bias),
                shared=mixer.shared is not None,
                shared_gate=mixer.shared_gate is not None,
            )
            return (
                [routing, ClampedGateForm(mixer.clamp.alpha, mixer.clamp.limit)] if mixer.clamp else [routing]
            )
        case GatedDeltaNet():
            return [
                DeltaNetForm(
                    values_per_key_head=mixer.value_heads // mixer.key_heads,
                    key_dim=mixer.key_dim,
                    value_dim=mixer.value_dim,
                    taps=mixer.taps,
                )
            ]
        case ShortConvolution():
            return [ConvolutionForm(taps=mixer.taps, bias=mixer.bias)]
        case _:
            return []


def _extras_form(mixer: Attention, usual: AttentionForm) -> ExtrasForm:
    return ExtrasForm(
        heads_per_kv_head=mixer.heads // mixer.kv_heads,
        dim=mixer.head_dim,
        norms=mixer.q_norm is not None,
        window=mixer.window > 0,
        fp8=usual.fp8,
        bias=mixer.qkv_bias,
        gated=mixer.gated,
        sinks=mixer.sinks,
        wide_norms=mixer.wide_norms,
        value_norm=mixer.value_norm,
        borrows=bool(mixer.borrows_from),
        query_growth=mixer.query_growth is not None,
        lone_sequence=usual.lone_sequences,
    )
