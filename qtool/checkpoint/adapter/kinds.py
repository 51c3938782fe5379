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
class Target:
    """A module of the base model, and the adapter's tensors for it."""

    module: str
    weight: Stored
    bias: Stored | None
    parts: Mapping[str, Stored]
    settings: AdapterSettings

    @property
    def shapes(self) -> Shapes:
        return {part: stored.shape for part, stored in self.parts.items()}

    def require(self, fits: bool) -> None:
        if not fits:
            raise self.settings.misfit(self.module)


def updated(target: Target) -> dict[str, Stored]:
    """The module's new weight, and its bias if that changes too, by their full names."""
    changed = _KINDS.get(target.settings.kind, _lora)(target)
    return {f"{target.module}.{parameter}": stored for parameter, stored in changed.items()}


def _lora(target: Target) -> dict[str, Stored]:
    parts = target.parts
    settings = target.settings
    embedding = f"{target.module}.weight" == EMBEDDING
    outputs, inputs = target.weight.shape[::-1] if embedding else target.weight.shape
    rank = settings.rank(target.module)
    scaling = settings.scaling(target.module)
    use_dora = settings.values.get("use_dora")  # torchtune leaves it out.
    if use_dora is not None and use_dora != ("magnitude" in parts):
        raise InputError(
            f"use_dora in {settings.folder / CONFIG} disagrees with the tensors of {target.module}. "
            "Use the file that training wrote."
        )
    wanted: dict[str, tuple[int, ...]] = {"lora_a": (rank, inputs), "lora_b": (outputs, rank)}
    wanted |= {part: (outputs,) for part in ("magnitude", "lora_b_bias") if part in parts}
    target.require(target.shapes == wanted)
    weight = updates.lora(target.weight, parts, scaling, embedding=embedding)
    if "magnitude" in parts:
        weight = updates.dora(weight, parts["magnitude"], embedding=embedding)
    if "lora_b_bias" in parts and target.bias:
        return {"weight": weight, "bias": updates.added(target.bias, parts["lora_b_bias"], scaling)}
    return {"weight": weight}


def _adalora(target: Target) -> dict[str, Stored]:
    """Training prunes each module's rank, perhaps to zero, while its scaling stays that of the first rank."""
    outputs, inputs = target.weight.shape
    rank = target.shapes.get("lora_e", (0,))[0]
    target.require(
        target.shapes == {"lora_a": (rank, inputs), "lora_b": (outputs, rank), "lora_e": (rank, 1)}
    )
    if rank == 0:
        return {}
    scaling = target.settings.number("lora_alpha") / (target.settings.count("init_r") + 1e-5)
    return {"weight": updates.adalora(target.weight, target.parts, scaling)}


def _vera(target: Target) -> dict[str, Stored]:
    """All modules share two random matrices, which are as large as the largest module needs."""
    outputs, inputs = target.weight.shape
    rank = target.settings.count("r")
    shapes = dict(target.shapes)
    down = shapes.pop("vera_a", ())
    up = shapes.pop("vera_b", ())
    target.require(shapes == {"vera_lambda_b": (outputs,), "vera_lambda_d": (rank,)})
    target.require(len(down) == len(up) == 2 and down[0] == up[1] == rank)
    target.require(down[1] >= inputs and up[0] >= outputs)
    return {"weight": updates.vera(target.weight, target.parts)}


def _oft(target: Target) -> dict[str, Stored]:
    """Each row of oft_R is the upper triangle of one block, or of all blocks if they share it."""
    settings = target.settings
    inputs = target.weight.shape[1]
    target.require(target.parts.keys() == {"oft_r"} and len(target.shapes["oft_r"]) == 2)
    blocks, entries = target.shapes["oft_r"]
    size = int((2 * entries) ** 0.5) + 1
    target.require(size * (size - 1) == 2 * entries and inputs % size == 0)
    target.require(blocks == (1 if settings.values.get("block_share") else inputs // size))
    terms = None
    if settings.values.get("use_cayley_neumann", True):
        terms = settings.count("num_cayley_neumann_terms", most=100)
    return {"weight": updates.oft(target.weight, target.parts["oft_r"], size=size, terms=terms)}


def _ia3(target: Target) -> dict[str, Stored]:
    outputs, inputs = target.weight.shape
    on_outputs = target.shapes == {"ia3_l": (outputs, 1)}
    target.require(on_outputs or target.shapes == {"ia3_l": (1, inputs)})
    changed = {"weight": updates.ia3(target.weight, target.parts["ia3_l"])}
    if on_outputs and target.bias:
        changed["bias"] = updates.ia3(target.bias, target.parts["ia3_l"])
    return changed


def _loha(target: Target) -> dict[str, Stored]:
    outputs, inputs = target.weight.shape
    rank = target.settings.rank(target.module)
    wanted = {f"hada_w{index}_a": (outputs, rank) for index in (1, 2)}
    wanted |= {f"hada_w{index}_b": (rank, inputs) for index in (1, 2)}
    target.require(target.shapes == wanted)
    return {"weight": updates.loha(target.weight, target.parts, target.settings.scaling(target.module))}


def _lokr(target: Target) -> dict[str, Stored]:
    target.require(_kronecker_shape(target.shapes) == target.weight.shape)
    return {"weight": updates.lokr(target.weight, target.parts, target.settings.scaling(target.module))}


def _kronecker_shape(shapes: Shapes) -> tuple[int, int] | None:
    """The shape of LoKr's update, or None if these tensors make none."""
    height = 1
    width = 1
    for name in ("lokr_w1", "lokr_w2"):
        match shapes.get(name), shapes.get(f"{name}_a"), shapes.get(f"{name}_b"):
            case (rows, columns), None, None:
                pass
            case None, (rows, rank), (same, columns) if rank == same:
                pass
            case _:
                return None
        height *= rows
        width *= columns
    return height, width


_KINDS: dict[str, Callable[[Target], dict[str, Stored]]] = {
    "ADALORA": _adalora,
    "IA3": _ia3,
    "LOHA": _loha,
    "LOKR": _lokr,
    "OFT": _oft,
    "VERA": _vera,
}
