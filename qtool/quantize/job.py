"""A job: one quantization of one model, planned and checked before any weight is read."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

import qtool
from qtool.checkpoint.reader import dtype_name
from qtool.distributed.launch import check_devices
from qtool.errors import InputError, option
from qtool.formats.manifest import Manifest
from qtool.hub import Source
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.native import NativeModel
from qtool.models.pretrained import Pretrained, check_ids
from qtool.models.saving import check_carried_names, folded_scales, scales_files
from qtool.quantize.auto.budget import Budget, make_budget
from qtool.quantize.calibration import compact, selection
from qtool.quantize.calibration.selection import CalibrationSet
from qtool.quantize.calibration.sufficiency import calibrates_only_gptq, check_enough_tokens
from qtool.quantize.estimate import JobEstimate
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.methods import scaling
from qtool.quantize.methods.table import METHODS
from qtool.quantize.plan import Plan, module_owners, plan_outline, with_schemes
from qtool.quantize.resume import Journal
from qtool.quantize.solver import scaling_recipes
from qtool.quantize.sources.native import operand_dtype
from qtool.quantize.task import Task, scale_dtype
from qtool.quantize.trimming import trimmed
from qtool.spec import QuantSpec
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.spec.keys import AUTO
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class JobOptions:
    calibration_files: Sequence[Path] = ()
    calibration: CalibrationSet | None = None  # An earlier job may have read those files already.
    device: torch.device = _CPU
    batch_size: int = MemorySettings.batch_size
    seed: int = 0
    strict: bool = False
    devices: int = 1
    constraints: FormatConstraints = ANY  # These are of the format that the result is for.
    hub_token: str | None = field(default=None, repr=False)  # Gated data sets need this.


@dataclass(frozen=True)
class Job:
    """`plan_job` makes one, and `run.run_job` carries it out."""

    model: Pretrained
    location: Source
    """Where the model came from. It is unrelated to a `BlockSource`, which calibrates."""
    spec: QuantSpec
    options: JobOptions
    plan: Plan
    calibration: CalibrationSet | None
    ranks: int
    budget: Budget | None = None
    """What linear:auto has to spend. Until it has chosen, the plan spends that evenly."""

    @property
    def device(self) -> torch.device:
        return self.options.device

    @property
    def operand_dtype(self) -> torch.dtype:
        """The dtype of the matrix products over the calibration tokens."""
        return operand_dtype(self.model.checkpoint.dtype, self.device)

    @property
    def scale_dtype(self) -> torch.dtype:
        return scale_dtype(self.model.checkpoint.dtype, self.options.constraints)

    @property
    def usual_memory_settings(self) -> MemorySettings:
        batch_size = self.options.batch_size
        if self.calibration and self.calibration.is_compact:  # A batch keeps its usual number of tokens.
            usual_length = min(selection.DEFAULT_LENGTH, self.model.outline.max_positions)
            batch_size *= max(1, usual_length // compact.LENGTH)
        return MemorySettings.usual(batch_size, self.device)

    def shares_head(self) -> bool:
        """Tell whether a tied embedding and head stay one, as far as is known without reading them."""
        return self.model.outline.tied and self.plan.recipes.get(HEAD) == self.plan.recipes.get(EMBEDDING)

    def recipe_names(self) -> dict[str, str]:
        """Return each quantized module's recipe, in words."""
        owners = module_owners(self.spec, self.model.outline.linears)
        return {
            module: "auto" if owners[module] == AUTO else str(recipe)
            for module, recipe in self.plan.recipes.items()
        }

    def size(self) -> int:
        """Return about how many bytes the weights will take."""
        schemes = {module: recipe.scheme for module, recipe in self.plan.recipes.items()}
        left_out = [HEAD] if self.shares_head() else []
        return self.model.outline.stored_bytes(schemes, self.model.checkpoint.dtype.itemsize, left_out)

    def channel_scales_bytes(self) -> int:
        """Return the size of the file in which a folder will record the folded channel scales."""
        groups = list(self.model.outline.groups)
        if not self.shares_head():
            groups.append(self.model.outline.head)
        folds = {
            group.producer: scaling.fold_record(torch.ones(group.width), group)
            for group in groups
            if scaling_recipes(group, self.plan.recipes)
        }
        return sum(map(len, scales_files(folded_scales(self.model, folds)).values()))

    def task(self, memory_settings: MemorySettings, *, tied: bool, journal: Journal | None = None) -> Task:
        """Return what each rank needs in order to run the block loop."""
        needs_inputs = self.plan.fp8_cache or any(recipe.calibrated for recipe in self.plan.recipes.values())
        return Task(
            plan=self.plan,
            sequences=self.calibration.sequences if self.calibration and needs_inputs else (),
            device=self.device,
            memory_settings=memory_settings,
            operand_dtype=self.operand_dtype,
            scale_dtype=self.scale_dtype,
            strict=self.options.strict,
            tied=tied,
            journal=(journal.state, journal.key) if journal else None,
        )

    def estimate(self, memory_settings: MemorySettings) -> JobEstimate:
        task = self.task(memory_settings, tied=self.shares_head())
        if self.calibration and self.plan.automatic:  # Choosing runs the tokens even if the method does not.
            task = replace(task, sequences=self.calibration.sequences)
        if isinstance(self.model, NativeModel):
            return JobEstimate(self.model.outline, task, dtype=self.model.checkpoint.dtype, ranks=self.ranks)
        from qtool.quantize.sources.transformers.estimate import TransformersEstimate

        return TransformersEstimate(self.model, task, ranks=self.ranks)

    def digest(self) -> str:
        """Return a hash of the job's inputs. A file counts as changed if its size or time has.

        The device, `operand_dtype` and the batch size are left out, so that a run can resume on another
        machine, or with less memory. They change the statistics slightly, and so some codes.
        """
        checkpoint = self.model.checkpoint
        constraints = self.options.constraints
        facts = {
            "origin": origin(self.model, self.location).data(),
            "files": [
                (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.files()
            ],
            "config": checkpoint.config,
            "copied": list(self.model.outline.copied),
            "spec": self.plan.spec,
            "calibration": self.calibration.record() if self.calibration else None,
            "limits": (constraints.name, constraints.scale_dtype_name, constraints.one_static_scale),
            "signed_scales": constraints.signed_scales,
            "global_scales": constraints.global_scales,
            "strict": self.options.strict,
            "ranks": self.ranks,
        }
        if self.budget and self.spec.auto and self.spec.auto.size_bytes:
            # What a size leaves for the weights also depends on the format, and on a compiled file's cache.
            facts["budget"] = self.budget.free
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def plan_job(
    model: Pretrained, location: Source, spec: QuantSpec, *, options: JobOptions, progress: Progress = silent
) -> Job:
    """Resolve the spec against the model, choose the calibration tokens, and refuse what cannot work."""
    if model.checkpoint.quantized:
        asking = "size" if spec.auto and spec.auto.tables and not spec.llama_cpp_name else "quant"
        raise InputError(
            f"{location.name} is quantized already, and a second rounding would add to its error. "
            f"Leave out {option(asking)}, or name the float model."
        )
    if any(spec.rules.values()) or spec.auto:
        model.check_can_be_quantized()
    spec = trimmed(spec, model.outline, options.constraints)
    plan = plan_outline(spec, model.outline, options.constraints)
    _check_stacked_modules(model, plan)
    if plan.fp8_cache and not isinstance(model, NativeModel):
        raise InputError(
            f"This {model.outline.family} model is calibrated on transformers' modules, where qtool cannot "
            "measure the keys and values that 'kv_cache' needs. Leave 'kv_cache' out of the spec."
        )
    budget = None
    if plan.automatic:
        budget = make_budget(model, spec, options.constraints, tied=model.confirm_tied())
        plan = with_schemes(plan, budget.even_choice(), model.outline, options.constraints)
    if plan.calibrated and not isinstance(model, NativeModel):
        from qtool.quantize.sources.transformers.checks import check_can_calibrate

        check_can_calibrate(model, plan)

    calibration = None
    if plan.calibrated:
        calibration = options.calibration or _choose_tokens(model, plan, options=options, progress=progress)
    elif options.calibration_files:
        raise InputError(
            f"{option('calibration')} was given, but nothing in the spec is calibrated. "
            "Use linear:int4-gptq, or leave it out."
        )
    _ = model.tokenizer  # An output without a working tokenizer would be of no use.
    check_carried_names(model.tokenizer_files)
    return Job(
        model=model,
        location=location,
        spec=spec,
        options=options,
        plan=plan,
        calibration=calibration,
        ranks=_count_ranks(calibration, options),
        budget=budget,
    )


def _check_stacked_modules(model: Pretrained, plan: Plan) -> None:
    schemes = {module: recipe.scheme for module, recipe in plan.recipes.items()}
    for module, parts in model.stacks.items():
        if len({schemes.get(part) for part in parts}) > 1:
            raise InputError(
                f"This model stores {module} as one tensor, so {', '.join(parts)} need one scheme. "
                "Make the overrides match all of them or none."
            )


def _choose_tokens(
    model: Pretrained, plan: Plan, *, options: JobOptions, progress: Progress
) -> CalibrationSet:
    widths = {module: width for module, (_, width) in model.outline.matrix_shapes.items()}
    length = model.sequence_length(
        plan.calibration_seq_length, "calibration_seq_length", selection.DEFAULT_LENGTH
    )
    widest = max(widths.values())
    limit = plan.calibration_limit or selection.default_limit(widest, length)
    short_length = min(length, compact.LENGTH)
    short_limit = compact.limit(widest, short_length)
    is_compact = _suits_compact_set(model, plan, options) and short_limit * short_length < limit * length
    if is_compact:
        length = short_length
        limit = short_limit
    chosen = selection.choose(
        options.calibration_files,
        model.tokenizer,
        budget_sequences=limit,
        spare_sequences=limit if plan.tunes else 0,
        is_compact=is_compact,
        length=length,
        seed=options.seed,
        tasks=plan.calibration_tasks,
        hub_token=options.hub_token,
        progress=progress,
    )
    check_ids([max(sequence) for sequence in chosen.sequences + chosen.spare], model.outline.vocab_size)
    hessian_widths = [
        widths[module] for module, recipe in plan.recipes.items() if METHODS[recipe.method].solve
    ]
    check_enough_tokens(chosen.sequences, plan, max(hessian_widths, default=0))
    return chosen


def _suits_compact_set(model: Pretrained, plan: Plan, options: JobOptions) -> bool:
    """Tell whether the user leaves the text to qtool, and the plan does with few tokens.

    An expert sees only a share of them, a range needs rare extremes, and with fewer than 4 bits there is more
    error to undo.
    """
    wishes = (plan.calibration_limit, plan.calibration_seq_length, plan.calibration_tasks)
    if options.calibration_files or any(wishes) or plan.tunes or not calibrates_only_gptq(plan):
        return False
    has_experts = any(linear.expert is not None for linear in model.outline.linears.values())
    schemes = {recipe.scheme for recipe in plan.recipes.values()}
    return not has_experts and all(scheme.bits >= 4 and not scheme.activations for scheme in schemes)


def _count_ranks(calibration: CalibrationSet | None, options: JobOptions) -> int:
    ranks = options.devices
    if calibration is None:
        if ranks > 1:
            log.info("Nothing is calibrated, so one device does the work.")
        return 1
    check_devices(ranks, options.device, option("devices"))
    sequences = len(calibration.sequences)
    if sequences < ranks:
        raise InputError(
            f"{ranks} devices cannot share {sequences} calibration sequences. Lower {option('devices')}."
        )
    return ranks


def origin(model: Pretrained, location: Source) -> Manifest:
    """Return the fields that every manifest starts with, which say where the model came from."""
    checkpoint = model.checkpoint
    recorded_tie = checkpoint.manifest.source_tied if checkpoint.manifest else None
    manifest = Manifest(
        source=location.name,
        revision=location.revision,
        dtype=dtype_name(checkpoint.dtype),
        source_tied=model.confirm_tied() if recorded_tie is None else recorded_tie,
        versions={"qtool": qtool.__version__, "torch": str(torch.__version__)},
    )
    if first_rounding := checkpoint.source_quantization:
        manifest = manifest.updated(source_quantization=first_rounding)
    return manifest.updated(adapter=checkpoint.adapter.record()) if checkpoint.adapter else manifest
