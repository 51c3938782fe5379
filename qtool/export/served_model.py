"""What one consumer can run of one model, in one format."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from qtool.errors import InputError, option
from qtool.export.exporter import Exporter
from qtool.export.served_experts import ServedExperts
from qtool.export.sizes import OutputDescription
from qtool.formats import compressed_tensors
from qtool.formats.codecs import CODECS
from qtool.formats.compressed_tensors_config import is_packed
from qtool.formats.consumers import Consumer
from qtool.formats.consumers.support import Support
from qtool.models.config import HEAD
from qtool.models.native import require_native
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.models.structure import outline_of
from qtool.models.tensor_parallel import rank_config
from qtool.spec import Scheme, parse_spec
from qtool.spec.constraints import ROUND_SHAPE, FormatConstraints, Shape, in_block
from qtool.spec.grids import MXFP4, NVFP4


def _example_specs(format: str) -> list[dict[str, Any]]:
    """Return the specs that a refusal may offer, best first."""
    int4 = "linear:int4-awq" if format == "awq" else "linear:int4-gptq"
    return [
        *({int4: {"groupsize": size, "symmetric": format != "awq"}} for size in (128, 64, 32, 16)),
        {"linear:fp8": {}},
        {"linear:fp8": {"activations": "static"}},
        {"linear:int8": {}},
    ]


def _is_packed_and_rounds(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.type in compressed_tensors.GRIDS and is_packed(scheme)


@dataclass(frozen=True)
class ServedModel:
    model: Pretrained
    exporter: Exporter
    consumer: Consumer
    format_constraints: FormatConstraints
    """What the format holds of a model that is split among `ranks`, whoever runs it."""
    ranks: int

    @cached_property
    def constraints(self) -> FormatConstraints:
        """The format's constraints, with the consumer's added."""
        base = self.format_constraints
        if self.exporter.name not in CODECS:
            return base

        # A tied head may be left out of the folder, and that of qtool's own folder may follow a quantized
        # embedding. Those are judged when the whole plan is known.
        constrains_head = not self.model.outline.tied and not self.exporter.is_checkpoint

        def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
            lacking = base.lacks(module, scheme, shape)
            if lacking or not (in_block(module) or constrains_head):
                return lacking
            served_shape = shape if shape == ROUND_SHAPE else self._shapes[module]
            return self._obstacle(module, scheme, served_shape)

        title = self.consumer.title
        outline = self.model.outline
        fused = [experts.linears for experts in outline.experts]
        if self._support.mixes != "any":
            dense = [group for group in outline.groups if group.linears[0].expert is None]
            fused += [modules for group in dense for modules in group.siblings() if len(modules) > 1]
        constraints = replace(
            base,
            name=f"{title} on {self.ranks} ranks" if self.ranks > 1 else title,
            verb="run",
            lacks=lacks,
            float16=self._support.always_float16,
            doubtful_grids={kernel.type for kernel in self._support.kernels or () if kernel.caveat},
            fused=fused,
            float_only=self._experts.float_only,
            lacks_together=self._experts.lacks_together,
        )
        if self._support.mixes == "none" and not base.uniform:
            constraints = replace(constraints, uniform=True, floats=True)
        return replace(constraints, example=self._example(constraints))

    def fault(self, contents: OutputDescription) -> str | None:
        """Return what keeps the consumer from running these contents rightly, if anything."""
        family = self.model.outline.family
        if family in self.consumer.unknown_families:
            return f"a {family} model"
        if self.misses_head(contents):
            return f"a {family} model whose head is not its embedding"
        if self.exporter.name not in CODECS:
            return None
        stored = {
            module: scheme
            for module, scheme in contents.schemes.items()
            if self.exporter.constraints.holds(module) and not (module == HEAD and contents.tied)
        }
        for module, scheme in stored.items():
            lacking = self._obstacle(module, scheme, self._shapes[module])
            if lacking:
                return f"{lacking}, which {module} has ({scheme})"
            kernel = self._support.kernel_for(scheme, self._shapes[module])
            if kernel and not kernel.float16 and self.model.checkpoint.dtype == torch.float16:
                return f"{scheme} in a float16 model, which {option('dtype', 'bfloat16')} would avoid"
        return self.constraints.fault(stored, self.model.outline.matrix_shapes, fp8_cache=False)

    def caveats(self, contents: OutputDescription) -> list[str]:
        """Return the warnings of the consumer's kernels for these contents."""
        kernels = [
            self._support.kernel_for(scheme, self._shapes[module])
            for module, scheme in contents.schemes.items()
            if in_block(module) and module not in self._expert_linears
        ]
        caveats = list(dict.fromkeys(kernel.caveat for kernel in kernels if kernel and kernel.caveat))
        has_fp4 = any(scheme.type in (NVFP4, MXFP4) for scheme in contents.schemes.values())
        if has_fp4 and self._is_unpacked_by_transformers and self.model.checkpoint.dtype != torch.bfloat16:
            caveats.append(
                "transformers unpacks FP4 to bfloat16, and this model has another dtype. "
                f"Load it in bfloat16, or export it with {option('dtype', 'bfloat16')}."
            )
        return caveats

    def misses_head(self, contents: OutputDescription) -> bool:
        """Tell whether the consumer would use the embedding as the head, although the two differ."""
        if self.model.outline.family not in self.consumer.always_tied:
            return False
        return not (contents.tied and self.model.confirm_tied())

    def refusal(self, fault: str) -> InputError:
        consumer = self.consumer
        family = self.model.outline.family
        is_beyond_a_spec = family in consumer.unknown_families or (
            family in consumer.always_tied
            and not self.model.confirm_tied()
            and not self.model.checkpoint.quantized
        )
        if is_beyond_a_spec:
            return InputError(
                f"{consumer.title} cannot run {fault}. Pass {option('consumer', 'transformers')}."
            )
        constraints = replace(self.constraints, name=consumer.title, verb="run")
        remedy = self.model.remedy_by_spec if self.model.checkpoint.quantized else "Use"
        return constraints.refusal(fault, remedy)

    @property
    def _support(self) -> Support:
        return self.consumer.formats[self.exporter.name]

    @property
    def _is_unpacked_by_transformers(self) -> bool:
        return self.consumer.name == "transformers" and self.exporter.name == compressed_tensors.NAME

    @cached_property
    def _loads_packed(self) -> bool:
        """Whether transformers loads the linears packed. Otherwise it cannot round their activations."""
        linears = [module for module in self.model.outline.linears if in_block(module)]
        return self.model.loads_packed({self.model.saved_name(module) for module in linears})

    @cached_property
    def _experts(self) -> ServedExperts:
        outline = self.model.outline
        return ServedExperts(
            outline.experts, outline.family, consumer=self.consumer, support=self._support.experts
        )

    @cached_property
    def _rank_outline(self) -> Outline:
        if self.ranks == 1:
            return self.model.outline
        return outline_of(rank_config(require_native(self.model, "Tensor parallelism").config, self.ranks))

    @cached_property
    def _seams(self) -> dict[str, int]:
        """For each linear, a number that divides every row at which the server joins or cuts its matrix."""
        if self._support.mixes == "any":  # It fuses nothing.
            return {}
        seams: dict[str, int] = {}
        for group in self._rank_outline.groups:
            for fused in group.siblings():
                is_cut = group.rows_by_module[fused[0]] != self.model.outline.matrix_shapes[fused[0]][0]
                rows = [group.rows_by_module[module] for module in (fused if is_cut else fused[:-1])]
                seams |= dict.fromkeys(fused, math.gcd(*rows))
        return seams

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        """For each linear, the shape of the matrix that a server multiplies: a rank's part, after fusing."""
        outline = self._rank_outline
        shapes = {HEAD: outline.matrix_shapes[HEAD]}
        for group in outline.groups:
            for fused in group.siblings():
                rows = sum(group.rows_by_module[module] for module in fused)
                shapes |= dict.fromkeys(fused, (rows, group.width))
        for experts in outline.experts:
            shapes |= dict.fromkeys(experts.linears, experts.shape)
        return shapes

    @cached_property
    def _expert_linears(self) -> frozenset[str]:
        return frozenset(linear for experts in self.model.outline.experts for linear in experts.linears)

    def _obstacle(self, module: str, scheme: Scheme, shape: Shape) -> str | None:
        takes_head = (
            self._support.quantized_head and self.model.outline.family not in self.consumer.float_head_of
        )
        if module == HEAD and not takes_head:
            return "a quantized head"
        if module == HEAD and scheme.grid_info.row_multiple > 1 and self._support.mixes != "any":
            return f"a head in {scheme.grid_title}"  # A server's loader wants a row of scales for each token.
        if module in self._expert_linears:
            return self._experts.obstacle(scheme, shape)
        if self._is_unpacked_by_transformers and _is_packed_and_rounds(scheme) and not self._loads_packed:
            return f"{scheme.grid_title} with rounded activations in a {self.model.outline.family} model"
        if shape != ROUND_SHAPE and self._seams.get(module, 0) % scheme.grid_info.row_multiple:
            return f"{scheme.grid_title} whose blocks of rows would straddle fused linears or ranks"
        return self._support.obstacle(scheme, shape)

    def _example(self, constraints: FormatConstraints) -> str | None:
        """Return a spec that these constraints allow for this very model."""
        shapes = {
            name: shape
            for name, shape in self.model.outline.matrix_shapes.items()
            if in_block(name) and name not in constraints.float_only
        }
        for data in _example_specs(self.exporter.name):
            [rule] = parse_spec(data).rules.values()
            assert rule is not None
            scheme = rule.with_groupsize(rule.options.groupsize or 0).scheme
            divides = all(width % scheme.group(width) == 0 for _, width in shapes.values())
            if divides and not any(
                constraints.obstacle(name, scheme, shape) for name, shape in shapes.items()
            ):
                return json.dumps(rule.data(brief=True))
        return None
