"""What an adapter does to the embedding and the head, which may share one tensor and may change in size."""

from collections.abc import Mapping
from typing import Any

from qtool.checkpoint import duplicates
from qtool.checkpoint.adapter import updates
from qtool.checkpoint.adapter.contents import AdapterContents
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.checkpoint.tensor_names import EMBEDDING, HEAD, PAIR
from qtool.errors import InputError
from qtool.formats.stored import Stored

TOKENS = "trainable_tokens_delta"

_OTHER = {EMBEDDING: HEAD, HEAD: EMBEDDING}
_TIED_BY_DEFAULT = ("gemma2", "gemma3_text", "smollm3")


def is_tied(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> bool:
    """Whether transformers gives both modules one tensor. It does not if two different ones are stored."""
    if not config.get("tie_word_embeddings", config.get("model_type") in _TIED_BY_DEFAULT):
        return False
    if all(name in tensors for name in PAIR):
        return duplicates.same_tensor(tensors[EMBEDDING], tensors[HEAD])
    return True


def trained_tables(
    base: Mapping[str, Stored], contents: AdapterContents, settings: AdapterSettings, *, tied: bool
) -> dict[str, Stored]:
    """Both tables as the trained model has them, before any low-rank update. `base` has both."""
    tables = {}
    for name in PAIR:
        other = _OTHER[name]
        sources = [contents.copies.get(name)]
        if tied and settings.values.get("ensure_weight_tying"):
            sources.insert(0, contents.copies.get(EMBEDDING))
            sources.append(contents.copies.get(other))
        sources.append(contents.originals.get(name))
        if tied:  # What PEFT loads into one of the two is in the other as well.
            sources.append(contents.originals.get(other))
        tables[name] = next((source for source in sources if source), base[name])

    rows = {name: _trained_rows(name, contents, settings, tied=tied) for name in PAIR}
    height = _height(base, tables, contents, [index for indices, _ in rows.values() for index in indices])
    for name, (indices, trained) in rows.items():
        table = tables[name]
        if not set(indices).issuperset(range(table.shape[0], height)):
            raise InputError(
                f"The adapter in {settings.folder} was trained with {height} tokens, but {name} has "
                f"{table.shape[0]} rows and the adapter does not hold the new ones. Name the resized "
                "model as its base, or save that table too, by save_embedding_layers or modules_to_save."
            )
        if table.shape[0] != height:
            table = updates.resized(table, height)
        if trained:
            if trained.shape != (len(indices), table.shape[1]) or max(indices) >= height:
                raise InputError(
                    f"{trained.name} in {trained.file} does not fit this model. Name its own base model."
                )
            table = updates.with_rows(table, indices, trained)
        tables[name] = table
    return tables


def _trained_rows(
    name: str, contents: AdapterContents, settings: AdapterSettings, *, tied: bool
) -> tuple[list[int], Stored | None]:
    """Which single rows of a table were trained, and their values. A tied head follows the embedding."""
    owners = [name, EMBEDDING] if tied and name not in contents.copies else [name]
    for owner in owners:
        module = owner.removesuffix(".weight")
        if trained := contents.parts.get(module, {}).get(TOKENS):
            return settings.token_indices(module), trained
    return [], None


def _height(
    base: Mapping[str, Stored], tables: Mapping[str, Stored], contents: AdapterContents, indices: list[int]
) -> int:
    """How many rows the tables had in training."""
    saved = [table.shape[0] for name, table in tables.items() if table is not base[name]]
    if down := contents.parts.get("model.embed_tokens", {}).get("lora_a"):
        saved.append(down.shape[-1])
    if up := contents.parts.get("lm_head", {}).get("lora_b"):
        saved.append(up.shape[0])
    if saved:
        return max(saved)
    return max([base[EMBEDDING].shape[0], *(index + 1 for index in indices)])
