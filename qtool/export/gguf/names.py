"""What llama.cpp calls each of a decoder's tensors, and how it wants them rearranged."""

from collections.abc import Sequence
from typing import Any

from qtool.export.gguf.table import architecture_of
from qtool.formats.gguf.library import library
from qtool.formats.gguf.place import Place, ValueHeads
from qtool.models.branch import Branch, Norm
from qtool.models.config import BLOCK_EMBEDDING, BLOCK_PROJECTION, EMBEDDING, HEAD, DecoderConfig
from qtool.models.linears import InputGroup, Role
from qtool.models.mixers import Attention, BlockInputGate, Experts, GatedDeltaNet, GatedMlp, ShortConvolution
from qtool.models.structure import block_branches, block_input_norm, stream_norm, tensor_shapes

_BY_ROLE = {
    Role.QUERY: "ATTN_Q",
    Role.KEY: "ATTN_K",
    Role.VALUE: "ATTN_V",
    Role.ATTENTION_OUTPUT: "ATTN_OUT",
    Role.GATE: "FFN_GATE",
    Role.UP: "FFN_UP",
    Role.DOWN: "FFN_DOWN",
}
_STACK_BY_FIRST_ROLE = {Role.QUERY: "ATTN_QKV", Role.GATE: "FFN_UP"}
# These name the norm before each of a block's branches, and the norm after it. No third branch has the first.
_NORMS_BY_POSITION = (
    ("ATTN_NORM", "ATTN_POST_NORM"),
    ("FFN_NORM", "FFN_POST_NORM"),
    ("", "PER_LAYER_POST_NORM"),
)


def float32_places(config: DecoderConfig) -> dict[str, Place]:
    """Return the place that each tensor would have in a file of float32, in the file's order.

    The keys are the decoder's names, but a stack of linears, such as Phi's qkv_proj, is one tensor.
    """
    layout = _Layout(config)
    layout.add(f"{EMBEDDING}.weight", "TOKEN_EMBD")
    if config.block_input_width:
        layout.add(f"{BLOCK_EMBEDDING}.weight", "PER_LAYER_TOKEN_EMBD")
        layout.add(f"{BLOCK_PROJECTION}.weight", "PER_LAYER_MODEL_PROJ")
        layout.add_norm(block_input_norm(config), "PER_LAYER_PROJ_NORM")
    for index in range(config.layers):
        layout.add_block(index)
    layout.add_norm(stream_norm(config, config.final_norm), "OUTPUT_NORM")
    layout.add(f"{HEAD}.weight", "OUTPUT")
    return layout.places


def value_heads_of(mixer: GatedDeltaNet, start: int = 0) -> ValueHeads | None:
    """Return how DeltaNet's value heads are reordered, or None if llama.cpp's order is the same."""
    if mixer.key_heads in (1, mixer.value_heads):
        return None
    return ValueHeads(keys=mixer.key_heads, values=mixer.value_heads, start=start)


class _Layout:
    def __init__(self, config: DecoderConfig) -> None:
        self.places: dict[str, Place] = {}
        self._config = config
        self._architecture = architecture_of(config)
        self._shapes = dict(tensor_shapes(config))
        self._block = 0

    def add(self, name: str, tensor: str, suffix: str = ".weight", **changes: Any) -> None:
        """Place one of the decoder's tensors. `tensor` names a member of the gguf package's MODEL_TENSOR."""
        gguf = library()
        member = gguf.MODEL_TENSOR[self._architecture.renames.get(tensor, tensor)]
        file_name = gguf.TENSOR_NAMES[member].format(bid=self._block) + suffix
        self.places[name] = Place(file_name, "F32", self._shapes[name], **changes)

    def add_norm(self, norm: Norm | None, tensor: str) -> None:
        if norm:
            self.add(f"{norm.name}.weight", tensor, offset=norm.offset)

    def add_block(self, index: int) -> None:
        self._block = index
        branches = block_branches(self._config, index)
        for branch, (before, after) in zip(branches, _NORMS_BY_POSITION, strict=False):
            self.add_norm(branch.norm, before)
            self._add_mixer(branch)
            self.add_norm(branch.post_norm, after)
            if branch.stream_scale:
                self.add(branch.stream_scale, "LAYER_OUT_SCALE")

    def _add_mixer(self, branch: Branch) -> None:
        match mixer := branch.mixer:
            case Attention():
                self._add_attention(mixer)
            case GatedMlp():
                self._add_by_role(mixer.input_groups)
            case Experts():
                self._add_experts(mixer)
            case GatedDeltaNet():
                self._add_delta_net(mixer)
            case ShortConvolution():
                self.add(f"{mixer.name}.conv.weight", "SHORTCONV_CONV")
                self._add_single(mixer.in_proj, "SHORTCONV_INPROJ")
                self._add_single(mixer.out_proj, "SHORTCONV_OUTPROJ")
            case BlockInputGate():
                self._add_single(mixer.in_proj, "PER_LAYER_INP_GATE")
                self._add_single(mixer.out_proj, "PER_LAYER_PROJ")
            case _:
                raise TypeError(f"llama.cpp has no tensors for the {type(mixer).__name__} mixer")

    def _add_linear(self, module: str, tensor: str, **changes: Any) -> None:
        for suffix in (".weight", ".bias"):
            if module + suffix in self._shapes:
                self.add(module + suffix, tensor, suffix, **changes)

    def _add_single(self, group: InputGroup, tensor: str, **changes: Any) -> None:
        [linear] = group.linears
        self._add_linear(linear.name, tensor, **changes)

    def _add_by_role(self, groups: Sequence[InputGroup], ending: str = "", head_dim: int = 0) -> None:
        """`ending` follows each role's name. With a `head_dim`, the rows of q and k go in Meta's order."""
        for group in groups:
            if group.stacked_as:
                name = f"{group.stacked_as}.weight"
                self._shapes[name] = (sum(group.rows_by_module.values()), group.width)
                self.add(name, _STACK_BY_FIRST_ROLE[group.linears[0].role])
                continue
            for linear in group.linears:
                is_turned = linear.role in (Role.QUERY, Role.KEY)
                tensor = _BY_ROLE[linear.role] + ending
                self._add_linear(linear.name, tensor, head_dim=head_dim if is_turned else 0)

    def _add_attention(self, mixer: Attention) -> None:
        self.add_norm(mixer.q_norm, "ATTN_Q_NORM")
        self.add_norm(mixer.k_norm, "ATTN_K_NORM")
        if mixer.sinks:
            self.add(f"{mixer.name}.sinks", "ATTN_SINKS")
        head_dim = mixer.head_dim if self._architecture.interleaved_rope else 0
        self._add_by_role(mixer.input_groups, head_dim=head_dim)

    def _add_experts(self, mixer: Experts) -> None:
        self._add_single(mixer.router_proj, "FFN_GATE_INP")
        if mixer.router.choice_bias:
            self.add(mixer.router.choice_bias, "FFN_EXP_PROBS_B", ".bias")
        if mixer.shared_gate:
            self._add_single(mixer.shared_gate, "FFN_GATE_INP_SHEXP")
        if mixer.shared_in_proj and mixer.shared_out_proj:
            self._add_by_role((mixer.shared_in_proj, mixer.shared_out_proj), ending="_SHEXP")

        # One tensor of the file holds every expert's gate weight, and so on for up, down and their biases.
        by_expert = [in_proj.linears + out_proj.linears for in_proj, out_proj in mixer.expert_groups]
        for linears in zip(*by_expert, strict=True):
            tensor = f"{_BY_ROLE[linears[0].role]}_EXP"
            for suffix in (".weight", ".bias") if mixer.bias else (".weight",):
                for expert, linear in enumerate(linears):
                    self.add(linear.name + suffix, tensor, suffix, experts=mixer.count, expert=expert)

    def _add_delta_net(self, mixer: GatedDeltaNet) -> None:
        name = mixer.name
        heads = value_heads_of(mixer)
        after_queries_and_keys = value_heads_of(mixer, start=2 * mixer.key_heads * mixer.key_dim)
        self.add(f"{name}.in_proj_qkv.weight", "ATTN_QKV", row_heads=after_queries_and_keys)
        self.add(f"{name}.conv1d.weight", "SSM_CONV1D", row_heads=after_queries_and_keys)
        self.add(f"{name}.in_proj_z.weight", "ATTN_GATE", row_heads=heads)
        self.add(f"{name}.in_proj_b.weight", "SSM_BETA", row_heads=heads)
        self.add(f"{name}.in_proj_a.weight", "SSM_ALPHA", row_heads=heads)
        self.add(f"{name}.A_log", "SSM_A", "", row_heads=heads, negated_exp=True)
        self.add(f"{name}.dt_bias", "SSM_DT", ".bias", row_heads=heads)
        self.add(f"{name}.norm.weight", "SSM_NORM")
        self._add_single(mixer.out_proj, "SSM_OUT", column_heads=heads)
