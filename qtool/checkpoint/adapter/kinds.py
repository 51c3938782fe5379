"""For each kind of adapter, the tensors that a module must have, and the update that they make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qtool.checkpoint.adapter import updates
from qtool.checkpoint.adapter.folders import CONFIG
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.checkpoint.tensor_names import EMBEDDING
from qtool.errors import InputError
from qtool.formats.stored import Stored

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class AdaptedModule:
    """A module of the base model, and the adapter's tensors for it."""

    name: str
    weight: Stored
    bias: Stored | None
    parts: Mapping[str, Stored]
    settings: AdapterSettings

    @property
    def shapes(self) -> Shapes:
        return {part: stored.shape for part, stored in self.parts.items()}

    def require(self, fits: bool) -> None:
        """Refuse the adapter unless its tensors fit this module."""
        if not fits:
            raise self.settings.misfit(self.name)


def updated(adapted: AdaptedModule) -> dict[str, Stored]:
    """Return the module's new weight, and its bias if that changes too, by their full names."""
    merge = _KINDS.get(adapted.settings.config.peft_type, _lora)
    changed = merge(adapted)
    return {f"{adapted.name}.{parameter}": stored for parameter, stored in changed.items()}


def _lora(adapted: AdaptedModule) -> dict[str, Stored]:
    parts = adapted.parts
    settings = adapted.settings
    embedding = f"{adapted.name}.weight" == EMBEDDING
    if embedding:  # It has a row for each input token, where a linear has one for each output.
        inputs, outputs = adapted.weight.shape
    else:
        outputs, inputs = adapted.weight.shape
    rank = settings.rank(adapted.name)
    scaling = settings.scaling(adapted.name)
    use_dora = settings.config.use_dora  # torchtune leaves it out.
    if use_dora is not None and use_dora != ("magnitude" in parts):
        raise InputError(
            f"use_dora in {settings.folder / CONFIG} disagrees with the tensors of {adapted.name}. "
            "Use the file that training wrote."
        )
    wanted: dict[str, tuple[int, ...]] = {"lora_a": (rank, inputs), "lora_b": (outputs, rank)}
    wanted |= {part: (outputs,) for part in ("magnitude", "lora_b_bias") if part in parts}
    adapted.require(adapted.shapes == wanted)
    weight = updates.lora(adapted.weight, parts, scaling, embedding=embedding)
    if "magnitude" in parts:
        weight = updates.dora(weight, parts["magnitude"], embedding=embedding)
    if "lora_b_bias" in parts and adapted.bias:
        return {"weight": weight, "bias": updates.added(adapted.bias, parts["lora_b_bias"], scaling)}
    return {"weight": weight}


def _adalora(adapted: AdaptedModule) -> dict[str, Stored]:
    """Training prunes each module's rank, perhaps to zero, while its scaling stays that of the first rank."""
    outputs, inputs = adapted.weight.shape
    rank = adapted.shapes.get("lora_e", (0,))[0]
    adapted.require(
        adapted.shapes == {"lora_a": (rank, inputs), "lora_b": (outputs, rank), "lora_e": (rank, 1)}
    )
    if rank == 0:
        return {}
    # PEFT adds this small number to the rank, so the merge does too.
    scaling = adapted.settings.positive("lora_alpha") / (adapted.settings.positive("init_r") + 1e-5)
    return {"weight": updates.adalora(adapted.weight, adapted.parts, scaling)}


def _vera(adapted: AdaptedModule) -> dict[str, Stored]:
    """All modules share two random matrices, which are as large as the largest module needs."""
    outputs, inputs = adapted.weight.shape
    rank = adapted.settings.positive("r")
    shapes = dict(adapted.shapes)
    down = shapes.pop("vera_a", ())
    up = shapes.pop("vera_b", ())
    adapted.require(shapes == {"vera_lambda_b": (outputs,), "vera_lambda_d": (rank,)})
    adapted.require(len(down) == len(up) == 2 and down[0] == up[1] == rank)
    adapted.require(down[1] >= inputs and up[0] >= outputs)
    return {"weight": updates.vera(adapted.weight, adapted.parts)}


def _oft(adapted: AdaptedModule) -> dict[str, Stored]:
    """Each row of oft_R is the upper triangle of one block, or of all blocks if they share it."""
    settings = adapted.settings
    inputs = adapted.weight.shape[1]
    adapted.require(adapted.parts.keys() == {"oft_r"} and len(adapted.shapes["oft_r"]) == 2)
    blocks, entries = adapted.shapes["oft_r"]
    # A block of this size has entries = size * (size - 1) / 2 above its diagonal.
    size = int((2 * entries) ** 0.5) + 1
    adapted.require(size * (size - 1) == 2 * entries and inputs % size == 0)
    expected_blocks = 1 if settings.config.block_share else inputs // size
    adapted.require(blocks == expected_blocks)
    terms = None
    if settings.config.use_cayley_neumann:
        terms = settings.positive("num_cayley_neumann_terms")
    return {"weight": updates.oft(adapted.weight, adapted.parts["oft_r"], size=size, terms=terms)}


def _ia3(adapted: AdaptedModule) -> dict[str, Stored]:
    outputs, inputs = adapted.weight.shape
    on_outputs = adapted.shapes == {"ia3_l": (outputs, 1)}
    adapted.require(on_outputs or adapted.shapes == {"ia3_l": (1, inputs)})
    changed = {"weight": updates.ia3(adapted.weight, adapted.parts["ia3_l"])}
    if on_outputs and adapted.bias:
        changed["bias"] = updates.ia3(adapted.bias, adapted.parts["ia3_l"])
    return changed


def _loha(adapted: AdaptedModule) -> dict[str, Stored]:
    outputs, inputs = adapted.weight.shape
    rank = adapted.settings.rank(adapted.name)
    wanted = {f"hada_w{index}_a": (outputs, rank) for index in (1, 2)}
    wanted |= {f"hada_w{index}_b": (rank, inputs) for index in (1, 2)}
    adapted.require(adapted.shapes == wanted)
    return {"weight": updates.loha(adapted.weight, adapted.parts, adapted.settings.scaling(adapted.name))}


def _lokr(adapted: AdaptedModule) -> dict[str, Stored]:
    adapted.require(_kronecker_shape(adapted.shapes) == adapted.weight.shape)
    return {"weight": updates.lokr(adapted.weight, adapted.parts, adapted.settings.scaling(adapted.name))}


def _kronecker_shape(shapes: Shapes) -> tuple[int, int] | None:
    """Return the shape of LoKr's update, or None if these tensors make none."""
    height = 1
    width = 1
    for name in ("lokr_w1", "lokr_w2"):
        match shapes.get(name), shapes.get(f"{name}_a"), shapes.get(f"{name}_b"):
            case (rows, columns), None, None:
                pass
            case None, (rows, rank), (other_rank, columns) if rank == other_rank:
                pass
            case _:
                return None
        height *= rows
        width *= columns
    return height, width


# The kinds that are not listed here are merged as LoRA is.
_KINDS: dict[str, Callable[[AdaptedModule], dict[str, Stored]]] = {
    "ADALORA": _adalora,
    "IA3": _ia3,
    "LOHA": _loha,
    "LOKR": _lokr,
    "OFT": _oft,
    "VERA": _vera,
}
