"""Who an output is for: a format's constraints, narrowed to what its consumer runs."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from qtool.errors import InputError, option
from qtool.export.exporter import Exporter, ExportSettings
from qtool.export.served_experts import ServedExperts, mix_of_schemes
from qtool.export.sizes import OutputDescription
from qtool.formats import compressed_tensors, own
from qtool.formats.codecs import CODECS
from qtool.formats.consumers import Consumer, readers_of
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.loader_modules import private_experts
from qtool.models.native import NativeModel, require_native, split_constraints
from qtool.models.pretrained import Pretrained
from qtool.models.structure import outline_of
from qtool.models.tensor_parallel import rank_config
from qtool.spec import Scheme, parse_spec
from qtool.spec.constraints import ROUND_SHAPE, FormatConstraints, Shape, Sizing, in_block
from qtool.spec.grids import FLOAT8

log = logging.getLogger(__name__)

# What a size budget sets aside for what the estimate cannot know: the manifest's record of each linear and of
# the chosen spec, and in a compiled file, the code of another compiler or CPU.
_RESERVE = 4096
_RESERVE_PER_MATRIX = 768
_RESERVE_FOR_CODE = {"so": 500_000, "pt2": 500_000, "pte": 50_000}


def _example_specs(format: str) -> list[dict[str, Any]]:
    """Return the specs that a refusal may offer, best first."""
    int4 = "linear:int4-awq" if format == "awq" else "linear:int4-gptq"
    return [
        *({int4: {"groupsize": size, "symmetric": format != "awq"}} for size in (128, 64, 32, 16)),
        {"linear:fp8": {}},
        {"linear:fp8": {"activations": "static"}},
        {"linear:int8": {}},
    ]


@dataclass(frozen=True)
class Delivery:
    """A model on its way to an exporter. `named` is the consumer that the user named, if any.

    With one, the output is held to what that consumer runs. Without, options that were left out suit the
    format's default consumer, and those that were given must suit some consumer of the format.
    """

    model: Pretrained
    exporter: Exporter
    settings: ExportSettings
    named: Consumer | None = None

    @cached_property
    def constraints(self) -> FormatConstraints:
        """What a plan must keep within, and what a quantized checkpoint is held to."""
        self._check_format_names_floats()
        sizing = self._sizing()
        if self.named:
            return replace(self._constraints_of(self.named), sizing=sizing)
        private = private_experts(self.model.outline)
        if private and self.exporter.is_checkpoint:  # qtool's own folder may be for qtool alone.
            return replace(self._format_constraints, sizing=sizing)
        one_of = [self._constraints_of(reader) for reader in self._readers]
        examples = [constraints.example for constraints in one_of if constraints.example]
        example = examples[0] if examples else self._format_constraints.example
        # Many who take a folder load it in transformers, which runs fewer experts than the servers do.
        also_suit = [
            constraints
            for reader, constraints in zip(self._readers, one_of, strict=True)
            if reader.converts_experts and self._expert_linears
        ]
        kind = "linear of experts that stay fused for every consumer"
        return replace(
            self._format_constraints,
            example=example,
            float_only=dict.fromkeys(private, kind) if self.exporter.name in CODECS else {},
            one_of=one_of,
            also_suit=also_suit,
            sizing=sizing,
        )

    def consumer(self, contents: OutputDescription) -> Consumer | None:
        """Return the consumer that will run these contents, or None if only qtool does, or refuse them."""
        if not self._readers:
            return None
        if self.exporter.is_checkpoint and EMBEDDING in contents.schemes:
            log.info("Only qtool loads a folder with a quantized embedding. 'qtool export' converts it.")
            return None
        if self.exporter.is_checkpoint and not own.is_standard(contents.schemes, EMBEDDING):
            log.info("Only qtool loads a folder with weights on this grid. 'qtool export' converts it.")
            return None
        if self.exporter.is_checkpoint and not private_experts(self.model.outline).isdisjoint(
            contents.schemes
        ):
            log.warning(
                "Only qtool loads a %s folder with quantized experts. %s leaves them float, for a server.",
                self.model.outline.family,
                option("consumer", "vllm"),
            )
            return None
        if self.named is None:
            self._check_head_is_read(contents)
        faults = {reader.name: self._fault(reader, contents) for reader in self._readers}
        able = [reader for reader in self._readers if faults[reader.name] is None]
        first = self._readers[0]
        fault = faults[first.name]
        if fault and not able:
            raise self._refusal(first, fault)
        if fault:
            # A checkpoint of qtool's own is often only a step toward another format.
            level = logging.INFO if self.exporter.is_checkpoint else logging.WARNING
            titles = " and ".join(reader.title for reader in able)
            log.log(level, "%s cannot run %s. This output is only for %s.", first.title, fault, titles)
        self._check_experts_are_not_misread(contents)
        for reader in self._readers[1:]:
            if reader.converts_experts and faults[reader.name] and self._expert_linears:
                log.warning(
                    "%s cannot run %s. For a folder that it loads, pass %s.",
                    reader.title,
                    faults[reader.name],
                    option("consumer", reader.name),
                )
        self._check_parts_can_be_joined(contents)
        return able[0]

    @cached_property
    def _readers(self) -> list[Consumer]:
        """The consumers that may run the output, with the default one first."""
        if self.named:
            return [self.named]
        readers = readers_of(self.exporter.name)
        if self.settings.ranks > 1:  # Those that can split a model come first.
            readers.sort(key=lambda reader: reader.rank_flag is None)
        return readers

    @cached_property
    def _format_constraints(self) -> FormatConstraints:
        return split_constraints(self.exporter.constraints, self.model, self.settings.ranks)

    @cached_property
    def _served_shapes(self) -> dict[str, Shape]:
        """For each linear, the shape of the matrix that a server multiplies: a rank's part, after fusing."""
        outline = self.model.outline
        if self.settings.ranks > 1:
            config = require_native(self.model, "Tensor parallelism").config
            outline = outline_of(rank_config(config, self.settings.ranks))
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

    def _experts_in(self, consumer: Consumer) -> ServedExperts:
        support = consumer.formats[self.exporter.name]
        outline = self.model.outline
        return ServedExperts(outline.experts, outline.family, consumer=consumer, support=support.experts)

    def _constraints_of(self, consumer: Consumer) -> FormatConstraints:
        """Return the format's constraints, with this consumer's added."""
        base = self._format_constraints
        if self.exporter.name not in CODECS:
            return base
        support = consumer.formats[self.exporter.name]

        # A tied head may be left out of the folder, and that of qtool's own folder may follow a quantized
        # embedding. Those are judged when the whole plan is known.
        constrains_head = not self.model.outline.tied and not self.exporter.is_checkpoint

        def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
            lacking = base.lacks(module, scheme, shape)
            if lacking or not (in_block(module) or constrains_head):
                return lacking
            served_shape = shape if shape == ROUND_SHAPE else self._served_shapes[module]
            return self._obstacle(consumer, module, scheme, served_shape)

        ranks = self.settings.ranks
        outline = self.model.outline
        fused = [experts.linears for experts in outline.experts]
        if support.mixes != "any":
            dense = [group for group in outline.groups if group.linears[0].expert is None]
            fused += [modules for group in dense for modules in group.siblings() if len(modules) > 1]
        served_experts = self._experts_in(consumer)
        constraints = replace(
            base,
            name=f"{consumer.title} on {ranks} ranks" if ranks > 1 else consumer.title,
            verb="run",
            lacks=lacks,
            float16=support.always_float16,
            fused=fused,
            float_only=served_experts.float_only,
            lacks_together=served_experts.lacks_together,
        )
        if support.mixes == "none" and not base.uniform:
            constraints = replace(constraints, uniform=True, floats=True)
        return replace(constraints, example=self._example(constraints))

    def _obstacle(self, consumer: Consumer, module: str, scheme: Scheme, shape: Shape) -> str | None:
        support = consumer.formats[self.exporter.name]
        takes_head = support.quantized_head and self.model.outline.family not in consumer.float_head_of
        if module == HEAD and not takes_head:
            return "a quantized head"
        if module in self._expert_linears:
            return self._experts_in(consumer).obstacle(scheme, shape)
        return support.obstacle(scheme, shape)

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

    def _fault(self, consumer: Consumer, contents: OutputDescription) -> str | None:
        """Return what keeps a consumer from running these contents rightly, if anything."""
        family = self.model.outline.family
        if family in consumer.unknown_families:
            return f"a {family} model"
        if self._misses_head(consumer, contents):
            return f"a {family} model whose head is not its embedding"
        if self.exporter.name not in CODECS:
            return None
        stored = {
            module: scheme
            for module, scheme in contents.schemes.items()
            if self.exporter.constraints.holds(module) and not (module == HEAD and contents.tied)
        }
        support = consumer.formats[self.exporter.name]
        for module, scheme in stored.items():
            lacking = self._obstacle(consumer, module, scheme, self._served_shapes[module])
            if lacking:
                return f"{lacking}, which {module} has ({scheme})"
            kernel = support.kernel_for(scheme, self._served_shapes[module])
            if kernel and not kernel.float16 and self.model.checkpoint.dtype == torch.float16:
                return f"{scheme} in a float16 model, which {option('dtype', 'bfloat16')} would avoid"
        return self._constraints_of(consumer).fault(stored, self.model.outline.matrix_shapes, fp8_cache=False)

    def _misses_head(self, consumer: Consumer, contents: OutputDescription) -> bool:
        """Tell whether the consumer would use the embedding as the head, although the two differ."""
        if self.model.outline.family not in consumer.always_tied:
            return False
        return not (contents.tied and self.model.confirm_tied())

    def _check_format_names_floats(self) -> None:
        """Refuse a format whose loaders would have to guess which of the model's matrices are quantized."""
        outline = self.model.outline
        is_plain = isinstance(self.model, NativeModel) or not (outline.experts or outline.left_float)
        if is_plain or self.exporter.name not in CODECS or self.exporter.name == compressed_tensors.NAME:
            return
        if outline.experts:
            cause = "it has experts"
        else:
            module, kind = next(iter(outline.left_float.items()))
            cause = f"{module} is a {kind}, and stays float"
        needs_other = self.named and compressed_tensors.NAME not in self.named.formats
        consumer = f" and {option('consumer', 'vllm')}" if needs_other else ""
        raise InputError(
            f"qtool does not write this {outline.family} model in the {self.exporter.name} format, "
            f"since {cause}. Use {option('format', compressed_tensors.NAME)}{consumer}."
        )

    def _check_experts_are_not_misread(self, contents: OutputDescription) -> None:
        """Write what transformers would misread only for a user who has named another consumer."""
        loadable = [experts for experts in self.model.outline.experts if experts.loads_apart]
        mix = mix_of_schemes(loadable, contents.schemes)
        if mix is None or self.exporter.name != compressed_tensors.NAME:
            return
        danger = f"transformers would load {mix} with wrong weights, and without an error."
        if self.named is None:
            raise InputError(f"{danger} Give all experts one scheme, or pass {option('consumer', 'vllm')}.")
        log.warning("%s Run this output only in %s.", danger, self.named.title)

    def _check_parts_can_be_joined(self, contents: OutputDescription) -> None:
        """Servers want the source's own tensors, and transformers may fail to join those."""
        joined = self.model.joined_weights()
        has_integers = any(scheme.type != FLOAT8 for scheme in contents.schemes.values())
        if not (joined and has_integers and any(reader.converts_experts for reader in self._readers)):
            return
        in_towers = [name for name, weight in joined.items() if weight.parts[0] in self.model.outline.copied]
        if in_towers:  # A tower is only passed on, tensor by tensor.
            fault = f"transformers cannot join a tower's {in_towers[0]} beside integer weights."
            if self.named:
                raise InputError(f"{fault} Pass {option('text_only', True)}, or name another consumer.")
            log.warning("%s It cannot load this output.", fault)
        elif self.named is None:
            log.warning(
                "transformers cannot run this model while %s is stored in parts beside integer weights. "
                "For a folder that it loads, pass %s.",
                next(iter(joined)),
                option("consumer", "transformers"),
            )

    def _check_head_is_read(self, contents: OutputDescription) -> None:
        """Refuse to untie a head that servers would replace by the embedding, some without a word."""
        missing = [reader for reader in self._readers if self._misses_head(reader, contents)]
        if missing and {EMBEDDING, HEAD} & contents.schemes.keys() and not contents.tied:
            titles = " and ".join(reader.title for reader in missing)
            raise InputError(
                f"{titles} would not read the head of this {self.model.outline.family} model, whose scheme "
                f"is not its embedding's. Keep them tied, with a spec such as "
                f"{option('quant', self.constraints.example)}, or pass {option('consumer', 'transformers')}."
            )

    def _refusal(self, consumer: Consumer, fault: str) -> InputError:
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
        constraints = replace(self._constraints_of(consumer), name=consumer.title, verb="run")
        remedy = "Export the float model with" if self.model.checkpoint.quantized else "Use"
        return constraints.refusal(fault, remedy)

    def _sizing(self) -> Sizing:
        """Return the sizes of this output, for a plan that must meet a size."""
        dtype = self.model.checkpoint.dtype
        shapes = self.model.outline.matrix_shapes
        scale_dtype_name = self.exporter.constraints.scale_dtype_name
        scale_dtype = getattr(torch, scale_dtype_name) if scale_dtype_name else dtype
        blank = OutputDescription(
            self.model, {}, tied=False, scale_dtype=scale_dtype, length=self.settings.max_seq_length
        )
        tensor_bytes = blank.tensor_sizer(partial(self.exporter.stored_bytes, dtype=dtype))
        reserve = _RESERVE + _RESERVE_PER_MATRIX * len(shapes) + _RESERVE_FOR_CODE.get(self.exporter.name, 0)
        if self.exporter.is_folder:  # It records the channel scales that GPTQ folds, one for each input.
            groups = self.model.outline.groups
            reserve += sum(torch.float32.itemsize * group.width for group in groups)

        def output_bytes(schemes: Mapping[str, Scheme], tied: bool) -> int:
            return self.exporter.size(replace(blank, schemes=schemes, tied=tied)) + reserve

        def weight_bytes(module: str, scheme: Scheme) -> int:
            return tensor_bytes(module, scheme, shapes[module])

        return Sizing(weight_bytes, output_bytes)
