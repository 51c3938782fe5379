"""A checkpoint of a family that only transformers' modules can run."""

import copy
import math
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.checkpoint.reader import dtype_name
from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.families import check_viewable
from qtool.models.families.wrappers import TIE_KEYS
from qtool.models.linears import InputGroup, LinearInfo, Role, TensorShapes
from qtool.models.native import NativeModel
from qtool.models.outline import BlockOutline, Outline
from qtool.models.pretrained import MISMATCH_REMEDY, Address, JoinedWeight, Pretrained
from qtool.models.surplus import NOT_FOR_TEXT
from qtool.models.text_part import TextPart
from qtool.models.transformers import building, obstacles, roles
from qtool.models.transformers.naming import Naming
from qtool.models.transformers.probe import Probe
from qtool.models.transformers.skeleton import Skeleton
from qtool.models.transformers.stages import Stage, find_stages, listed_expert_groups
from qtool.models.whole_checkpoint import open_whole
from qtool.numerics.weight import Weight, dense
from qtool.tokenizers.portable import portable_config

_CPU = torch.device("cpu")
_UNLIMITED_POSITIONS = 1 << 20  # A recurrent model's config states no limit.
_LARGEST_BESIDE_HEAD = 1 << 20  # A larger tensor outside the blocks is copied in a shard of its own kind.


class TransformersModel(Pretrained):
    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        *,
        tokenizer: Path | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        trust_remote_code: bool = False,
        dequantize: bool = False,
        text_part: TextPart | None = None,
    ) -> None:
        """With a `text_part`, this is only the text model within the checkpoint."""
        stored = open_whole(path, dtype, params=params, adapter=adapter, dequantize=dequantize)
        self._whole = stored
        self._native_views: dict[torch.dtype, NativeModel] = {}
        if text_part:
            stored = text_part.view_of(stored)
        self._text_part = text_part
        self.family = stored.config["model_type"]
        self.address = Address(
            path=path.absolute(),
            dtype=stored.dtype,
            params=params.absolute() if params else None,
            adapter=adapter.absolute() if adapter else None,
            trust_remote_code=trust_remote_code,
            dequantize=dequantize,
            text_only=text_part is not None,
        )
        self._tokenizer_path = tokenizer
        self.checkpoint = stored
        modules = self._build(torch.float32)
        self.naming = Naming(modules, stored)
        self.checkpoint = self.naming.checkpoint
        self.probe = self._run_probe(modules)
        self.experts = [each for each in self.naming.experts if each.path in self.probe.calls]
        """The modules of experts that a text reaches."""
        self.stages: list[list[Stage]] = []
        """The stages of each block."""
        self.outline = self._make_outline()
        self.checkpoint.as_stored = self._tensors_that_keep_their_dtype()

    def open_native(self) -> NativeModel:
        address = self.address
        dtype = self.checkpoint.dtype
        if dtype not in self._native_views:
            check_viewable(self.checkpoint.config, trust_remote_code=address.trust_remote_code)
            self._native_views[dtype] = NativeModel(
                address.path,
                dtype,
                tokenizer=self._tokenizer_path,
                params=address.params,
                adapter=address.adapter,
                dequantize=address.dequantize,
                text_only=address.text_only,
                text_part=self._text_part,
                opened=self._whole,
            )
        return self._native_views[dtype]

    def decoder_only(self) -> Self:
        outline = self.outline
        used = set(self.probe.used)
        for name in self.probe.used & self.naming.bindings.converted.keys():
            used.update(self.naming.bindings.stored_names_of(name))
        idle_roles = (NOT_FOR_TEXT, roles.NOT_LOADED)
        view = copy.copy(self)
        view.address = replace(self.address, decoder_only=True)
        view.outline = replace(
            outline,
            copied={name: shape for name, shape in outline.copied.items() if name in used},
            left_float={
                module: role for module, role in outline.left_float.items() if role not in idle_roles
            },
        )
        return view

    def skeleton(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Skeleton:
        """Return the model's modules, which compute in `dtype` on `device` and hold no weights."""
        if device == _CPU and dtype == torch.float32:
            return self.probe.skeleton
        return Skeleton(self._build(dtype), self.naming.sources, device)

    def weight(self, name: str) -> Weight:
        """Read a weight by the name that a `ForwardPass` is given."""
        conversion = self.naming.bindings.converted.get(name)
        if conversion:
            return conversion.run(name, self.probe.skeleton.model, lambda part: dense(self.checkpoint[part]))
        return super().weight(name)

    def is_stored_as_floats(self, name: str) -> bool:
        return super().is_stored_as_floats(name) and name not in self.naming.bindings.converted

    def joined_weights(self) -> Mapping[str, JoinedWeight]:
        bindings = self.naming.bindings
        in_experts = {fused.name for experts in self.experts for fused in experts.fused_weights}
        return {
            name: JoinedWeight(tuple(bindings.stored_names_of(name)), partial(self.weight, name))
            for name, conversion in bindings.converted.items()
            # A weight that would be converted again cannot be stored as it is.
            if conversion.fails_when_quantized() and name not in in_experts and bindings.loads_as_is(name)
        }

    def loads_packed(self, modules: Collection[str]) -> bool:
        linears = [path for module, path in self.loader_names().items() if module in modules]
        return building.initializes_without(self._build(torch.float32), linears)

    def check_can_be_quantized(self) -> None:
        obstacles.check_most_can_be_quantized(self.outline, self.naming.blanks)

    def saved_name(self, module: str) -> str:
        return self.naming.saved_names.get(f"{module}.weight", module).removesuffix(".weight")

    def _as_saved(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """What a folder passes on, such as a tower, has the adapter merged into it."""
        if self.checkpoint.adapter is None:
            return tensors
        return tensors | {
            name: self.checkpoint.entry(name) for name in self.outline.copied if name in tensors
        }

    def loader_names(self) -> Mapping[str, str]:
        stored_as = {
            path: self.saved_name(name.removesuffix(".weight"))
            for name, paths in self.naming.owners.items()
            if name.endswith(".weight")
            for path in paths[:1]
        }
        modules = self.probe.skeleton.model.named_modules()
        return {stored_as.get(path, path): path for path, module in modules if isinstance(module, nn.Linear)}

    def arrange_for_saving(self, weights: MutableMapping[str, Weight]) -> None:
        for experts in self.naming.experts:
            if experts.in_proj.stacked.experts[0].names[0] in weights:
                experts.arrange_for_saving(weights)
        for usual, saved in self.naming.saved_names.items():
            if usual in weights:
                weights[saved] = weights.pop(usual)

    def saved_config(self, tied: bool) -> dict[str, Any]:
        dropped: tuple[str, ...] = (*QUANTIZATION_KEYS, "transformers_weights")
        changes: dict[str, Any] = {"dtype": dtype_name(self.checkpoint.dtype)}
        changes["torch_dtype"] = changes["dtype"]
        if tied != self.outline.tied:
            changes["tie_word_embeddings"] = tied
            dropped += TIE_KEYS

        def changed(config: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in config.items() if key not in dropped} | changes

        config = changed(portable_config(self.checkpoint.config, self.tokenizer))
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = changed(config["text_config"])
        return config

    def _build(self, dtype: torch.dtype) -> PreTrainedModel:
        return building.build(
            self.checkpoint.config,
            self.checkpoint.folder,
            dtype=dtype,
            trust_remote_code=self.address.trust_remote_code,
        )

    def _run_probe(self, modules: PreTrainedModel) -> Probe:
        naming = self.naming
        with building.refusing(f"run this {self.family} model on text alone"):
            probe = Probe(
                Skeleton(modules, naming.sources, _CPU),
                naming.blanks,
                vocab_size=len(naming.bindings.weights[naming.tables[f"{EMBEDDING}.weight"]]),
                experts=[experts.path for experts in naming.experts],
            )
        lacking = sorted(naming.missing & probe.used)
        if lacking:
            raise InputError(f"{self.checkpoint.folder} lacks the tensor {lacking[0]}. {MISMATCH_REMEDY}")
        return probe

    def _make_outline(self) -> Outline:
        naming = self.naming
        tables = (f"{EMBEDDING}.weight", f"{HEAD}.weight")
        in_experts = {
            name for each in self.experts for fused in each.fused_weights for name in fused.stacked.names
        }
        found = roles.Roles(self.probe, self.experts, naming.owners)
        role_by_name = {
            name: found.role_of(name)
            for name, blank in naming.blanks.items()
            if blank.dim() > 1
            and name not in in_experts
            and name not in tables
            and name not in naming.missing
        }
        quantizable = {name for name, role in role_by_name.items() if role is None}
        left_float = {name.removesuffix(".weight"): role for name, role in role_by_name.items() if role}
        for name in naming.bindings.unused:
            if name not in naming.blanks and len(self.checkpoint.shapes.get(name, ())) > 1:
                left_float[name.removesuffix(".weight")] = roles.NOT_LOADED

        rest = {name: shape for name, shape in self.checkpoint.shapes.items() if name not in tables}
        blocks = [self._block_outline(index, quantizable, rest) for index in range(len(self.probe.blocks))]
        beside_head = {
            name: shape
            for name, shape in rest.items()
            if name in self.probe.used and math.prod(shape) <= _LARGEST_BESIDE_HEAD
        }
        return Outline(
            family=self.family,
            max_positions=self._max_positions(),
            tied=naming.tied,
            embedding=self._table_group(EMBEDDING, Role.EMBEDDING),
            blocks=tuple(blocks),
            head=self._table_group(HEAD, Role.HEAD),
            beside_head=beside_head,
            copied={name: shape for name, shape in rest.items() if name not in beside_head},
            left_float=left_float,
            experts=tuple(experts.outline() for experts in self.experts),
            leaves_misfits=True,
        )

    def _block_outline(self, index: int, quantizable: set[str], rest: TensorShapes) -> BlockOutline:
        """Find a block's stages, and take its tensors out of `rest`."""
        naming = self.naming
        experts = {each.path: each for each in self.experts}
        stages = find_stages(
            self.probe, index, quantizable=quantizable, stored=naming.owners, experts=experts
        )
        self.stages.append(stages)
        parts = [tuple(stage.group for stage in stages if stage.group.linears)]
        for stage in stages:
            if stage.experts:
                parts += [stage.experts.groups(expert, index) for expert in range(stage.experts.count)]
        listed = listed_expert_groups(self.probe, index, quantizable=quantizable, owners=naming.owners)
        parts += [(group,) for group in listed]

        prefix = f"{self.probe.blocks[index]}."
        names = []
        for weight_name, source in naming.sources.items():
            if weight_name.startswith(prefix):
                names += [*source.names, *naming.bindings.stored_names_of(weight_name)]
        tensors = {name: rest.pop(name) for name in names if name in rest}
        return BlockOutline(tensors, parts=tuple(part for part in parts if part))

    def _table_group(self, module: str, role: Role) -> InputGroup:
        if f"{module}.weight" not in self.naming.blanks:
            name = self.naming.saved_names[f"{module}.weight"]
            raise InputError(f"{self.checkpoint.folder} lacks the tensor {name}. {MISMATCH_REMEDY}")
        rows, width = self.naming.blanks[f"{module}.weight"].shape
        return InputGroup(role.value, (LinearInfo(module, (rows, width), role),))

    def _max_positions(self) -> int:
        config = self.probe.skeleton.model.config.get_text_config(decoder=True)
        keys = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        limits = [getattr(config, key, None) for key in keys]
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_POSITIONS)

    def _tensors_that_keep_their_dtype(self) -> frozenset[str]:
        """Return the tensors that are not cast to the model's dtype, such as a recurrent state's decay.

        Those are integers, what the checkpoint stores in another dtype than the rest, and whatever is neither
        a weight nor a bias.
        """
        checkpoint = self.checkpoint
        linears = {f"{module}.weight" for module in self.outline.linears}
        kept = set()
        for name in checkpoint.shapes.keys() - linears - checkpoint.schemes.keys():
            is_ordinary = name.endswith((".weight", ".bias")) or len(checkpoint.shapes[name]) > 2
            if not is_ordinary or FLOATS.get(checkpoint.entry(name).dtype) != checkpoint.stored_dtype:
                kept.add(name)
        return frozenset(kept)
