"""What an adapter does to the embedding and the head, which may share one tensor and may change in size."""

from collections.abc import Mapping
from typing import Any

from qtool.checkpoint import duplicates
from qtool.checkpoint.adapter import updates
from qtool.checkpoint.adapter.contents import AdapterContents
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.checkpoint.tensor_names import EMBEDDING, EMBEDDING_AND_HEAD, HEAD
from qtool.errors import InputError
from qtool.formats.stored import Stored

# An adapter that trained only some tokens keeps their rows under this name.
TRAINED_ROWS = "trainable_tokens_delta"

_OTHER = {EMBEDDING: HEAD, HEAD: EMBEDDING}
_TIED_BY_DEFAULT = ("gemma2", "gemma3_text", "smollm3")


def is_tied(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> bool:
    """Return whether transformers gives both modules one tensor. It does not if two stored ones differ."""
    if not config.get("tie_word_embeddings", config.get("model_type") in _TIED_BY_DEFAULT):
        return False
    if all(name in tensors for name in EMBEDDING_AND_HEAD):
        return duplicates.same_tensor(tensors[EMBEDDING], tensors[HEAD])
    return True


def trained_embeddings(
    base: Mapping[str, Stored], contents: AdapterContents, settings: AdapterSettings, *, tied: bool
) -> dict[str, Stored]:
    """Return the embedding and the head as the trained model has them, before any low-rank update."""
    matrices = {
        name: _saved_matrix(name, contents, settings, tied=tied) or base[name] for name in EMBEDDING_AND_HEAD
    }
    trained_rows = {name: _trained_rows(name, contents, settings, tied=tied) for name in EMBEDDING_AND_HEAD}
    all_indices = [index for indices, _ in trained_rows.values() for index in indices]
    vocab_size = _trained_vocab_size(base, matrices, contents, trained_indices=all_indices)

    for name, (indices, values) in trained_rows.items():
        matrix = matrices[name]
        height, width = matrix.shape
        if not set(indices).issuperset(range(height, vocab_size)):
            raise InputError(
                f"The adapter in {settings.folder} was trained with {vocab_size} tokens, but {name} has "
                f"{height} rows and the adapter does not hold the new ones. Name the resized "
                "model as its base, or save that table too, by save_embedding_layers or modules_to_save."
            )
        if height != vocab_size:
            matrix = updates.resized(matrix, vocab_size)
        if values:
            if values.shape != (len(indices), width) or max(indices) >= vocab_size:
                raise InputError(
                    f"{values.name} in {values.file} does not fit this model. Name its own base model."
                )
            matrix = updates.with_rows(matrix, indices, values)
        matrices[name] = matrix
    return matrices


def _saved_matrix(
    name: str, contents: AdapterContents, settings: AdapterSettings, *, tied: bool
) -> Stored | None:
    """Return the adapter's whole matrix for the embedding or the head: the first that PEFT would use."""
    other = _OTHER[name]
    if tied and settings.config.ensure_weight_tying:  # The trained copies are then tied too.
        candidates = [contents.copies.get(EMBEDDING), contents.copies.get(HEAD)]
    else:
        candidates = [contents.copies.get(name)]
    candidates.append(contents.originals.get(name))
    if tied:  # What PEFT loads into one of the two is in the other as well.
        candidates.append(contents.originals.get(other))
    return next((stored for stored in candidates if stored), None)


def _trained_rows(
    name: str, contents: AdapterContents, settings: AdapterSettings, *, tied: bool
) -> tuple[list[int], Stored | None]:
    """Return which single rows were trained, and their values. A tied head follows the embedding."""
    owners = [name, EMBEDDING] if tied and name not in contents.copies else [name]
    for owner in owners:
        module = owner.removesuffix(".weight")
        if values := contents.parts.get(module, {}).get(TRAINED_ROWS):
            return settings.token_indices(module), values
    return [], None


def _trained_vocab_size(
    base: Mapping[str, Stored],
    matrices: Mapping[str, Stored],
    contents: AdapterContents,
    *,
    trained_indices: list[int],
) -> int:
    """Return how many tokens the model had in training. No config says so, but the adapter's tensors do."""
    sizes = [matrix.shape[0] for name, matrix in matrices.items() if matrix is not base[name]]
    if down := contents.parts.get("model.embed_tokens", {}).get("lora_a"):
        sizes.append(down.shape[-1])
    if up := contents.parts.get("lm_head", {}).get("lora_b"):
        sizes.append(up.shape[0])
    if sizes:
        return max(sizes)
    return max(base[EMBEDDING].shape[0], max(trained_indices, default=0) + 1)
