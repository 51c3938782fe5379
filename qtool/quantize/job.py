"""One quantization: checked when it is made, then run one block at a time into a folder."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import qtool
from qtool.errors import InputError, UnavailableError
from qtool.formats import compressed_tensors
from qtool.formats.checkpoint import dtype_name
from qtool.hub import Source
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layout import block_layout, branch_shapes, matrix_shapes, table_group, tensor_shapes
from qtool.models.pretrained import Pretrained, check_ids
from qtool.models.saving import FolderWriter
from qtool.output import MANIFEST
from qtool.progress import Progress, silent
from qtool.quantize import auto, calibration
from qtool.quantize.methods import METHODS
from qtool.quantize.plan import make_plan, module_owners
from qtool.quantize.solver import Solver, Weights
from qtool.quantize.streams import Streams, operand_dtype
from qtool.spec import QuantSpec
from qtool.spec.keys import AUTO
from qtool.spec.limits import ANY, Limits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    calibration: Sequence[Path] = ()
    device: str = "cpu"
    batch_size: int = 2
    seed: int = 0
    strict: bool = False
    token: str | None = field(default=None, repr=False)  # the Hub's, for data sets
    limits: Limits = ANY  # of the format that the result is for


class Job:
    """Making one reads no weight, and refuses all that can be refused before the work starts."""

    def __init__(
        self,
        model: Pretrained,
        source: Source,
        spec: QuantSpec,
        options: Options,
        progress: Progress = silent,
    ) -> None:
        if model.checkpoint.quantized:
            raise InputError(
                f"{source.name} is quantized already, and a second rounding would add to its error. "
                "Leave out --quant, or name the float model."
            )
        self.model, self.source, self.options = model, source, options
        self.device = torch.device(options.device)
        self.operands = operand_dtype(model.checkpoint.dtype, self.device)
        self.spec, self.plan = spec, make_plan(spec, matrix_shapes(model.config), options.limits)
        for module, parts in model.stacks.items():
            if len({(recipe := self.plan.recipes.get(part)) and recipe.scheme for part in parts}) > 1:
                raise InputError(
                    f"This model stores {module} as one tensor, so {', '.join(parts)} need one scheme. "
                    "Make the overrides match all of them or none."
                )
        if self.plan.automatic:
            auto.check(model, spec, options.limits)
        self.calibration = self._choose_tokens(progress) if self.plan.calibrated else None
        if options.calibration and not self.plan.calibrated:
            raise InputError(
                "--calibration was given, but nothing in the spec is calibrated. "
                "Use linear:int4-gptq, or leave it out."
            )
        _ = model.tokenizer  # an output without a working tokenizer would be of no use

    def _choose_tokens(self, progress: Progress) -> calibration.Calibration:
        model, plan, options = self.model, self.plan, self.options
        length = model.context(
            plan.calibration_seq_length, "calibration_seq_length", calibration.DEFAULT_LENGTH
        )
        shapes = matrix_shapes(model.config)
        limit = plan.calibration_limit or calibration.default_limit(
            max(w for _, w in shapes.values()), length
        )
        hub = plan.calibration_tasks, options.token, progress
        chosen = calibration.choose(options.calibration, model.tokenizer, limit, length, options.seed, *hub)
        check_ids([max(sequence) for sequence in chosen.sequences], model.config.vocab_size)
        widest = max((shapes[m][1] for m, r in plan.recipes.items() if METHODS[r.method].solve), default=0)
        if chosen.tokens < 2 * widest:
            log.warning(
                "%d calibration tokens are too few for layers %d wide, "
                "and the result may be worse than rounding. Give at least %d.",
                *(chosen.tokens, widest, 2 * widest),
            )
        return chosen

    def _shares_head(self) -> bool:
        return self.plan.recipes.get(HEAD) == self.plan.recipes.get(EMBEDDING)

    def recipes(self) -> dict[str, str]:
        """Each quantized module's recipe, in words."""
        owners = module_owners(self.spec, matrix_shapes(self.model.config))
        return {m: "auto" if owners[m] == AUTO else str(recipe) for m, recipe in self.plan.recipes.items()}

    def size(self) -> int:
        """About how many bytes the weights will take."""
        if self.plan.automatic:
            return auto.budget_bytes(self.model, self.spec, self.options.limits)
        shapes, itemsize = dict(tensor_shapes(self.model.config)), self.model.checkpoint.dtype.itemsize
        if self.model.config.tied and self._shares_head():
            del shapes[f"{HEAD}.weight"]
        schemes = {f"{module}.weight": recipe.scheme for module, recipe in self.plan.recipes.items()}
        return sum(
            schemes[name].bytes(shape, itemsize) if name in schemes else math.prod(shape) * itemsize
            for name, shape in shapes.items()
        )

    def write(self, folder: Path, progress: Progress = silent) -> dict[str, Any]:
        """Fill an empty folder, and return its manifest."""
        try:
            self._resolve(progress)
            return self._write(folder, progress)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(
                f"{self.device} has no room to quantize one block of this model. "
                "Close other programs that use it, or pass --device cpu."
            ) from error

    def _resolve(self, progress: Progress) -> None:
        if self.plan.automatic and self.calibration:
            sequences, seed, limits = self.calibration.sequences, self.options.seed, self.options.limits
            chosen = auto.resolve(self.model, self.spec, sequences, self.device, progress, seed, limits)
            plan = make_plan(chosen, matrix_shapes(self.model.config), limits)
            self.plan = replace(plan, label=self.plan.label)
            text = json.dumps(chosen.data(brief=True))
            log.info("%s chose this spec, which --quant takes as it is:\n%s", AUTO, text)

    @torch.inference_mode()
    def _write(self, folder: Path, progress: Progress) -> dict[str, Any]:
        scales = getattr(torch, name) if (name := self.options.limits.scales) else None
        solver = Solver(self.plan.recipes, self.model.checkpoint.dtype, self.options.strict, scales)
        tied = self._shares_head() and self.model.tied
        writer = FolderWriter(self.model, folder, compressed_tensors)
        progress("Quantizing", 0, writer.shards.count)
        for weights in self._shards(solver, tied):
            writer.write(weights)
            progress("Quantizing", writer.shards.written, writer.shards.count)
        if raised := solver.raised_damping():
            log.warning(
                "The damping was raised for %d layers; %s records by how much.", len(raised), MANIFEST
            )
        return writer.finish(self._manifest(solver), self.model.tokenizer_files)

    def _shards(self, solver: Solver, tied: bool) -> Iterator[Weights]:
        config, options, embedding = self.model.config, self.options, f"{EMBEDDING}.weight"
        weights = self._read([embedding])
        original = weights[embedding]
        solver.solve(table_group(config, EMBEDDING), weights)
        streams = None
        if self.calibration and (self.plan.kv_cache or any(r.calibrated for r in self.plan.recipes.values())):
            sequences = self.calibration.sequences
            streams = Streams(
                config,
                (original, weights[embedding]),
                sequences,
                options.batch_size,
                self.device,
                self.operands,
            )
        del original
        yield weights

        for index in range(config.layers):
            weights = {}
            for branch in block_layout(config, index):
                weights |= self._read([name for name, _ in branch_shapes(config, branch)])
                if streams:
                    streams.solve_branch(branch, weights, solver, self.plan.kv_cache)
                    continue
                for group in branch.groups:
                    solver.solve(group, weights)
            yield weights

        weights = self._read([f"{FINAL_NORM}.weight", *([] if tied else [f"{HEAD}.weight"])])
        if streams and not tied:
            streams.solve_normed(table_group(config, HEAD), weights, solver)
        elif not tied:
            solver.solve(table_group(config, HEAD), weights)
        yield weights

    def _read(self, names: Sequence[str]) -> Weights:
        read = self.model.checkpoint.tensor
        return {name: read(self.model.stored_name(name)).to(self.device) for name in names}

    def _manifest(self, solver: Solver) -> dict[str, Any]:
        return {
            **origin(self.model, self.source),
            "label": self.plan.label,
            "spec": self.plan.spec,
            "calibration": self.calibration and self.calibration.record(),
            "calibration_dtype": self.calibration and dtype_name(self.operands),
            "fallbacks": sum("fallback" in record for record in solver.records.values()),
            "layers": solver.records,
        }


def origin(model: Pretrained, source: Source) -> dict[str, Any]:
    """The fields that every manifest starts with."""
    return {
        "source": source.name,
        "revision": source.revision,
        **({"adapter": adapter.record()} if (adapter := model.checkpoint.adapter) else {}),
        "dtype": dtype_name(model.checkpoint.dtype),
        "versions": {"qtool": qtool.__version__, "torch": str(torch.__version__)},
    }
