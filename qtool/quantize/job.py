"""One quantization: checked when it is made, then run one block at a time into a folder."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qtool
from qtool.errors import InputError
from qtool.formats import compressed_tensors, manifest
from qtool.formats.checkpoint import dtype_name
from qtool.formats.shards import ShardWriter
from qtool.hub import Source
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layout import block_layout, branch_shapes, matrix_shapes, tensor_shapes
from qtool.models.pretrained import Pretrained, check_ids
from qtool.output import MANIFEST
from qtool.progress import Progress, silent
from qtool.quantize import calibration
from qtool.quantize.plan import make_plan
from qtool.quantize.solver import Solver
from qtool.quantize.streams import Streams
from qtool.spec import QuantSpec
from qtool.weight import Weight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    calibration: Sequence[Path] = ()
    device: str = "cpu"
    batch_size: int = 2
    seed: int = 0
    strict: bool = False


class Job:
    """Making one reads no weight, and refuses all that can be refused before the work starts."""

    def __init__(self, model: Pretrained, source: Source, spec: QuantSpec, options: Options) -> None:
        if model.checkpoint.schemes:
            raise InputError(
                f"{source.name} is quantized already, and a second rounding would add to its error. "
                "Leave out --quant, or name the float model."
            )
        self.model, self.source, self.options = model, source, options
        self.device = torch.device(options.device)
        self.plan = make_plan(spec, matrix_shapes(model.config))
        self.calibration = self._choose_tokens() if self.plan.calibrated else None
        if options.calibration and not self.plan.calibrated:
            raise InputError(
                "--calibration was given, but nothing in the spec is calibrated. "
                "Use linear:int4-gptq, or leave it out."
            )
        _ = model.tokenizer  # an output without a working tokenizer would be of no use

    def _choose_tokens(self) -> calibration.Calibration:
        model, plan, options = self.model, self.plan, self.options
        length = model.context(
            plan.calibration_seq_length, "calibration_seq_length", calibration.DEFAULT_LENGTH
        )
        limit = plan.calibration_limit or calibration.DEFAULT_LIMIT
        chosen = calibration.choose(options.calibration, model.tokenizer, limit, length, options.seed)
        check_ids([max(sequence) for sequence in chosen.sequences], model.config.vocab_size)
        widest = max(w for m, (_, w) in matrix_shapes(model.config).items() if m in plan.recipes)
        if chosen.tokens < 2 * widest:
            log.warning(
                "%d calibration tokens are too few for layers %d wide, "
                "and the result may be worse than rounding. Give at least %d.",
                *(chosen.tokens, widest, 2 * widest),
            )
        return chosen

    def _shares_head(self) -> bool:
        return self.plan.recipes.get(HEAD) == self.plan.recipes.get(EMBEDDING)

    def size(self) -> int:
        """About how many bytes the weights will take."""
        total, itemsize = 0.0, self.model.checkpoint.dtype.itemsize
        for name, shape in tensor_shapes(self.model.config):
            module = name.removesuffix(".weight")
            if module == HEAD and self.model.config.tied and self._shares_head():
                continue
            each = float(itemsize)
            if recipe := self.plan.recipes.get(module):
                scheme = recipe.scheme
                each = scheme.bits / 8 + (itemsize + (not scheme.symmetric)) / scheme.group(shape[1])
            total += each * math.prod(shape)
        return round(total)

    @torch.inference_mode()
    def write(self, folder: Path, progress: Progress = silent) -> dict[str, Any]:
        """Fill an empty folder, and return its manifest."""
        solver = Solver(self.plan.recipes, self.options.strict)
        tied = self._shares_head() and self.model.tied
        writer = ShardWriter(folder, self.model.config.layers + 2)
        progress("Quantizing", 0, writer.count)
        for weights in self._shards(solver, tied):
            encoded = (compressed_tensors.encode(name, weight) for name, weight in weights.items())
            writer.write({name: tensor for tensors in encoded for name, tensor in tensors.items()})
            weights.clear()
            progress("Quantizing", writer.written, writer.count)
        writer.finish()
        if raised := solver.raised_damping():
            log.warning(
                "The damping was raised for %d layers; %s records by how much.", len(raised), MANIFEST
            )
        for name, data in self.model.tokenizer_files.items():
            (folder / name).write_bytes(data)
        (folder / "config.json").write_text(json.dumps(self._config(tied), indent=2) + "\n")
        (folder / MANIFEST).write_bytes(data := manifest.encode(self._manifest(solver)))
        return json.loads(data)

    def _shards(self, solver: Solver, tied: bool) -> Iterator[dict[str, Weight]]:
        config = self.model.config
        floats = self._read([f"{EMBEDDING}.weight"])
        solved = solver.solve({EMBEDDING: floats[f"{EMBEDDING}.weight"]})
        streams = None
        if self.calibration:
            embeddings = floats[f"{EMBEDDING}.weight"], solved[EMBEDDING]
            streams = Streams(
                config, embeddings, self.calibration.sequences, self.options.batch_size, self.device
            )
            del embeddings
        yield _merge(floats, solved)

        for index in range(config.layers):
            block: dict[str, Weight] = {}
            for branch in block_layout(config, index):
                floats = self._read([name for name, _ in branch_shapes(config, branch)])
                if streams:
                    solved = streams.solve_branch(branch, floats, solver)
                else:
                    solved = solver.solve({m: floats[f"{m}.weight"] for g in branch.groups for m in g.rows})
                block |= _merge(floats, solved)
            yield block

        floats = self._read([f"{FINAL_NORM}.weight", *([] if tied else [f"{HEAD}.weight"])])
        if tied:
            solved = {}
        else:
            solved = (
                streams.solve_head(floats, solver)
                if streams
                else solver.solve({HEAD: floats[f"{HEAD}.weight"]})
            )
        yield _merge(floats, solved)

    def _read(self, names: Sequence[str]) -> dict[str, Tensor]:
        read = self.model.checkpoint.tensor
        return {name: read(self.model.stored_name(name)).to(self.device) for name in names}

    def _config(self, tied: bool) -> dict[str, Any]:
        config, dtype = dict(self.model.checkpoint.config), dtype_name(self.model.checkpoint.dtype)
        schemes = {m: r.scheme for m, r in self.plan.recipes.items() if not (tied and m == HEAD)}
        ignored = [m for m in matrix_shapes(self.model.config) if m not in schemes and m != EMBEDDING]
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
        config["tie_word_embeddings"] = tied
        config["quantization_config"] = compressed_tensors.describe(schemes, ignored, EMBEDDING)
        return config

    def _manifest(self, solver: Solver) -> dict[str, Any]:
        return {
            **origin(self.model, self.source),
            "label": self.plan.label,
            "spec": self.plan.spec,
            "calibration": self.calibration and self.calibration.record(),
            "fallbacks": sum("fallback" in record for record in solver.records.values()),
            "layers": solver.records,
        }


def origin(model: Pretrained, source: Source) -> dict[str, Any]:
    """The fields that every manifest starts with."""
    return {
        "source": source.name,
        "revision": source.revision,
        "dtype": dtype_name(model.checkpoint.dtype),
        "versions": {"qtool": qtool.__version__, "torch": str(torch.__version__)},
    }


def _merge(floats: dict[str, Tensor], solved: Mapping[str, Weight]) -> dict[str, Weight]:
    """A shard's weights. `floats` is emptied, so that its tensors can be freed."""
    merged = {name: solved.get(name.removesuffix(".weight"), tensor) for name, tensor in floats.items()}
    floats.clear()
    return merged
