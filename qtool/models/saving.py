"""Writing a model as a Hugging Face folder, with a shard for each block."""

import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch

from qtool.formats import manifest
from qtool.formats.codecs import Codec
from qtool.formats.compressed_tensors import KV_SCALES, encode
from qtool.formats.shards import ShardWriter
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import kv_scale_names
from qtool.models.layout import block_layout, branch_shapes
from qtool.models.pretrained import Pretrained
from qtool.models.saved_config import config_for
from qtool.output import MANIFEST
from qtool.spec import Scheme
from qtool.weight import Weight, scheme_of, stack


def shard_names(model: Pretrained) -> list[list[str]]:
    """The tensors of the embedding, of each block, and of the rest. A tied head is not among them."""
    config, blocks = model.config, []
    for index in range(config.layers):
        branches = block_layout(config, index)
        blocks.append([name for branch in branches for name, _ in branch_shapes(config, branch)])
        blocks[-1] += kv_scale_names(branches[0]) if model.checkpoint.kv_cache else ()
    return [
        [f"{EMBEDDING}.weight"],
        *blocks,
        [f"{FINAL_NORM}.weight", *[f"{HEAD}.weight"] * (not model.tied)],
    ]


def restack(model: Pretrained, weights: MutableMapping[str, Weight]) -> None:
    """Join the modules that this family stores as one."""
    for module, parts in model.stacks.items():
        if f"{next(iter(parts))}.weight" in weights:
            rows = torch.tensor([row for each in parts.values() for row in each]).argsort()
            weights[f"{module}.weight"] = stack([weights.pop(f"{part}.weight") for part in parts])[rows]


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


class FolderWriter:
    """Takes the embedding, each block, and then the rest. Without a codec, all must be floats.

    With a `rank`, it writes that one's files. Ranks other than 0 have only the blocks.
    """

    def __init__(self, model: Pretrained, folder: Path, codec: Codec | None, rank: int | None = None) -> None:
        self.model, self.folder, self.codec = model, folder, codec
        self.shards = ShardWriter(folder, model.config.layers + 2 * (not rank), rank)
        self.schemes: dict[str, Scheme | None] = {}  # of every matrix
        self.kv_cache = False

    def state(self) -> dict[str, Any]:
        """JSON data, from which `restore` goes on."""
        schemes = {module: scheme and scheme.model_dump() for module, scheme in self.schemes.items()}
        shards = {name: getattr(self.shards, name) for name in ("written", "size", "files")}
        return {"schemes": schemes, "kv_cache": self.kv_cache, "shards": shards}

    def restore(self, state: Mapping[str, Any]) -> set[str]:
        """Returns the names of the shards that the folder must then be given."""
        self.schemes = {module: fields and Scheme(**fields) for module, fields in state["schemes"].items()}
        self.kv_cache = state["kv_cache"]
        vars(self.shards).update(state["shards"])
        return set(self.shards.files.values())

    def write(self, weights: dict[str, Weight]) -> Path:
        """Empties `weights`, and returns their shard."""
        restack(self.model, weights)
        tensors: dict[str, torch.Tensor] = {}
        for name in list(weights):
            weight = weights.pop(name).to(torch.device("cpu"))
            if len(weight.shape) == 2:
                self.schemes[name.removesuffix(".weight")] = scheme_of(weight)
            self.kv_cache |= name.endswith(KV_SCALES)
            tensors |= (self.codec.encode if self.codec else encode)(name, weight)
        return self.shards.write(tensors)

    def finish(self, record: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
        """Add the config, these files and the manifest, and return the last."""
        self.shards.finish()
        config, beside = config_for(self.model, HEAD not in self.schemes), {}
        if self.codec:
            schemes = {module: scheme for module, scheme in self.schemes.items() if scheme}
            ignored = [m for m in dict.fromkeys([*self.schemes, HEAD]) if m not in schemes and m != EMBEDDING]
            config["quantization_config"] = settings = self.codec.describe(
                schemes, ignored, EMBEDDING, self.kv_cache
            )
            beside = self.codec.beside(settings)
        written = {name: json_bytes(value) for name, value in {"config.json": config, **beside}.items()}
        for name, data in {**self.model.licences, **files, **written}.items():
            (self.folder / name).write_bytes(data)
        names = sorted(file.name for file in self.folder.iterdir())
        (self.folder / MANIFEST).write_bytes(data := manifest.encode({**record, "files": names}))
        return json.loads(data)
