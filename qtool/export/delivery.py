"""Who an output is for: the consumers that may run it, and what the user is told of those that cannot."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from qtool.errors import InputError, option
from qtool.export.exporter import Exporter, ExportSettings
from qtool.export.served_experts import has_packed_weights, mix_of_schemes
from qtool.export.served_model import ServedModel
from qtool.export.sizes import OutputDescription
from qtool.export.sizing import output_sizing
from qtool.formats import compressed_tensors
from qtool.formats.codecs import CODECS
from qtool.formats.consumers import Consumer, readers_of
from qtool.formats.consumers.table import UNSERVED_GRIDS
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.loader_modules import has_misread_nvfp4, private_experts
from qtool.models.native import NativeModel, require_native, split_constraints
from qtool.models.pretrained import Pretrained
from qtool.models.structure import all_branches
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.spec.grids import AFFINE

log = logging.getLogger(__name__)


def _stacked_experts(model: NativeModel) -> list[list[str]]:
    """Return the linears that a file stacks: the gates of a block's experts, their ups, and their downs."""
    return [
        list(modules)
        for branch in all_branches(model.config)
        for same_of_each in zip(*branch.mixer.expert_groups, strict=True)
        for modules in zip(*(group.rows_by_module for group in same_of_each), strict=True)
    ]


def _on_private_grids(schemes: Mapping[str, Scheme]) -> set[Scheme]:
    """Return the schemes that keep other programs from loading qtool's own folder."""
    return {scheme for scheme in schemes.values() if scheme.type not in compressed_tensors.GRIDS}


def _report_private_grids(schemes: set[Scheme]) -> None:
    titles = " and ".join(sorted({scheme.grid_title for scheme in schemes}))
    consumer = "mlx" if all(scheme.type == AFFINE for scheme in schemes) else "llama.cpp"
    log.info(
        "Only qtool loads a folder with weights in %s. 'qtool export' converts it, as with %s.",
        titles,
        option("consumer", consumer),
    )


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
        sizing = output_sizing(self.model, self.exporter, self.settings.max_seq_length)
        if self.named:
            return replace(self._served[self.named.name].constraints, sizing=sizing)
        private = private_experts(self.model.outline)
        if private and self.exporter.is_checkpoint:  # qtool's own folder may be for qtool alone.
            return replace(self._format_constraints, sizing=sizing)
        one_of = [served.constraints for served in self._served.values()]
        examples = [constraints.example for constraints in one_of if constraints.example]
        example = examples[0] if examples else self._format_constraints.example
        # Many who take a folder load it in transformers, which runs fewer experts than the servers do.
        also_suit = [
            constraints
            for reader, constraints in zip(self._readers, one_of, strict=True)
            if reader.converts_experts and self.model.outline.experts
        ]
        float_only = dict(self._format_constraints.float_only)
        if self.exporter.name in CODECS:
            float_only |= dict.fromkeys(private, "linear of experts that stay fused for every consumer")
        if self._unserved:
            one_of.append(self._unserved)
        return replace(
            self._format_constraints,
            example=example,
            float_only=float_only,
            one_of=one_of,
            also_suit=also_suit,
            sizing=sizing,
        )

    def check_stored_experts(self) -> None:
        """Refuse a checkpoint whose experts are quantized, if the output can hold them only as floats."""
        in_experts = {linear for each in self.model.outline.experts for linear in each.linears}
        if in_experts.isdisjoint(self.constraints.float_only.keys() & self.model.schemes.keys()):
            return
        experts = f"the experts of a {self.model.outline.family} model"
        if self.named:
            cause = f"{self.named.title} loads {experts} only as floats"
        else:
            cause = f"Servers load {experts} only as floats"
        raise InputError(
            f"{cause}, and these are quantized. Export the float model with {option('quant')}, which then "
            f"leaves its experts float, or turn all of this one into floats with {option('format', 'hf')}."
        )

    def consumer(self, contents: OutputDescription) -> Consumer | None:
        """Return the consumer that will run these contents, or None if only qtool does, or refuse them."""
        if not self._readers:
            return None
        if self.exporter.is_checkpoint and (private := _on_private_grids(contents.schemes)):
            _report_private_grids(private)
            return None
        if self.exporter.is_checkpoint and EMBEDDING in contents.schemes:
            log.info("Only qtool loads a folder with a quantized embedding. 'qtool export' converts it.")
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
        if self.exporter.is_checkpoint and has_misread_nvfp4(self.model.outline, contents.schemes):
            log.warning(
                "Only qtool loads this folder, since transformers would misread its experts in NVFP4. "
                "'qtool export' converts it for a server, as with %s.",
                option("consumer", "vllm"),
            )
            return None
        if self.named is None:
            self._check_head_is_read(contents)
        faults = {name: served.fault(contents) for name, served in self._served.items()}
        able = [reader for reader in self._readers if faults[reader.name] is None]
        first = self._readers[0]
        fault = faults[first.name]
        shapes = self.model.outline.matrix_shapes
        if (
            not able
            and self._unserved
            and not self._unserved.fault(contents.schemes, shapes, fp8_cache=False)
        ):
            log.warning(
                "No server that qtool knows runs this scheme from the %s format. "
                "For a folder that vLLM runs, pass %s.",
                self.exporter.name,
                option("format", compressed_tensors.NAME),
            )
            return None
        if fault and not able:
            raise self._served[first.name].refusal(fault)
        if fault:
            # A checkpoint of qtool's own is often only a step toward another format.
            level = logging.INFO if self.exporter.is_checkpoint else logging.WARNING
            titles = " and ".join(reader.title for reader in able)
            log.log(level, "%s cannot run %s. This output is only for %s.", first.title, fault, titles)
        self._check_experts_are_not_misread(contents, able[0])
        for reader in self._readers[1:]:
            if reader.converts_experts and faults[reader.name] and self.model.outline.experts:
                log.warning(
                    "%s cannot run %s. For a folder that it loads, pass %s.",
                    reader.title,
                    faults[reader.name],
                    option("consumer", reader.name),
                )
        self._check_parts_can_be_joined(contents)
        for caveat in self._served[able[0].name].caveats(contents):
            log.warning("%s", caveat)
        return able[0]

    @cached_property
    def _unserved(self) -> FormatConstraints | None:
        """What may be written although no consumer runs it, if the user has named none."""
        if self.named:
            return None
        if self.exporter.is_checkpoint:

            def lacks_together(schemes: Mapping[str, Scheme]) -> str | None:
                return None if _on_private_grids(schemes) else "a model that other programs would load"

            return replace(self._format_constraints, lacks_together=lacks_together)
        grids = UNSERVED_GRIDS.get(self.exporter.name)
        return replace(self._format_constraints, grids=grids) if grids else None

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
        if self.exporter.holds_whole_model:
            return split_constraints(self.exporter.constraints, self.model, self.settings.ranks)
        model = require_native(self.model, "One file")
        constraints = self.exporter.constraints_for(model)
        return replace(constraints, fused=[*constraints.fused, *_stacked_experts(model)])

    @cached_property
    def _served(self) -> dict[str, ServedModel]:
        """What each of the readers runs, by its name."""
        return {
            reader.name: ServedModel(
                self.model,
                self.exporter,
                reader,
                format_constraints=self._format_constraints,
                ranks=self.settings.ranks,
            )
            for reader in self._readers
        }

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

    def _check_experts_are_not_misread(self, contents: OutputDescription, consumer: Consumer) -> None:
        """Refuse experts that transformers would misread. If another consumer is named, only warn of them."""
        if self.exporter.name != compressed_tensors.NAME:
            return
        outline = self.model.outline
        loadable = [experts for experts in outline.experts if experts.loads_apart]
        if mix := mix_of_schemes(loadable, contents.schemes):
            misread = mix
            remedy = "Give all experts one scheme"
        elif has_misread_nvfp4(outline, contents.schemes):
            misread = "experts in NVFP4"
            remedy = "Give the experts another grid"
        else:
            return
        danger = f"transformers would load {misread} with wrong weights, and without an error."
        if self.named is None:
            raise InputError(f"{danger} {remedy}, or pass {option('consumer', 'vllm')}.")
        log.warning("%s Run this output only in %s.", danger, consumer.title)

    def _check_parts_can_be_joined(self, contents: OutputDescription) -> None:
        """Servers want the source's own tensors, and transformers may fail to join those."""
        joined = self.model.joined_weights()
        is_packed = has_packed_weights(contents.schemes)
        if not (joined and is_packed and any(reader.converts_experts for reader in self._readers)):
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
        missing = [served.consumer for served in self._served.values() if served.misses_head(contents)]
        if missing and {EMBEDDING, HEAD} & contents.schemes.keys() and not contents.tied:
            titles = " and ".join(reader.title for reader in missing)
            raise InputError(
                f"{titles} would not read the head of this {self.model.outline.family} model, whose scheme "
                f"is not its embedding's. Keep them tied, with a spec such as "
                f"{option('quant', self.constraints.example)}, or pass {option('consumer', 'transformers')}."
            )
