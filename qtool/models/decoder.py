"""The decoder: an embedding, the branches of all the blocks, a last norm and the head."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.gpu import ops as gpu_ops
from qtool.models.block_inputs import BlockInputs
from qtool.models.cache import Cache
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.fused_cpu_decoder import fuse_if_possible
from qtool.models.layers import BranchList, LoadedNorm, PackedBranch
from qtool.models.native import NativeModel
from qtool.models.op_forms import feature_forms, usual_attention_form
from qtool.models.packed_linear import PackedLinear
from qtool.models.packed_table import pack_table
from qtool.models.rope import RopeTables, long_rope_after
from qtool.models.standard import Target, first_unsupported
from qtool.models.step import ALL_ROWS, LAST_ROW, Span, Step
from qtool.models.structure import all_branches, stream_norm
from qtool.system import memory
from qtool.system.progress import Progress, counted, silent


def backend_for(
    model: NativeModel, device: torch.device, *, self_contained: bool = False, **options: Any
) -> Backend:
    """Return a backend whose ops have passed their self-test in the form that this model needs."""
    attention = usual_attention_form(model, self_contained=self_contained)
    return Backend(
        device,
        model.checkpoint.dtype,
        attention=attention,
        forms=feature_forms(model.config, attention),
        self_contained=self_contained,
        **options,
    )


class Decoder(nn.Module):
    """A model's weights, packed for a backend. What it remembers of a sequence lies in a `Cache`.

    It reads, packs and drops one input group at a time, so it never holds the model twice.
    """

    def __init__(
        self,
        model: NativeModel,
        backend: Backend,
        capacity: int,
        *,
        fuse_branches: bool = False,
        embedding: Any = None,
        block_embedding: Any = None,
        branches: Any = None,
        progress: Progress = silent,
    ) -> None:
        """`capacity` is the length of the longest sequence.

        With `fuse_branches`, a `FusedCpuDecoder` runs the branches where it can. `embedding` is a module with
        a `rows` method, for a backend whose kernels only multiply, and `block_embedding` is the same for the
        table of the block inputs. `branches` replaces a `BranchList`.
        """
        super().__init__()
        self.config = model.config
        self.backend = backend
        self.capacity = capacity

        def table(module: str) -> PackedLinear:
            name = model.stored_name(f"{module}.weight")
            return pack_table(model.checkpoint, name, backend, after_norm=module == HEAD)

        self.head = table(HEAD)
        if embedding is None:
            embedding = self.head if model.confirm_tied() else table(EMBEDDING)
        self.embedding = embedding
        self.block_inputs: BlockInputs | None = None
        if self.config.block_input_width:
            self.block_inputs = BlockInputs(self.config, model.checkpoint, backend, table=block_embedding)
        self.branches: Any = (
            self._load_branches(model, fuse_branches, progress) if branches is None else branches
        )
        self.norm = LoadedNorm(stream_norm(self.config, self.config.final_norm), model.checkpoint, backend)

    def _load_branches(self, model: NativeModel, fuse_branches: bool, progress: Progress) -> nn.Module:
        branches = all_branches(self.config)
        ropes = RopeTables(self.config, self.capacity, self.backend.device)

        def read() -> Iterator[PackedBranch]:
            for branch in counted(progress, "Loading", branches):
                yield PackedBranch(branch, model.checkpoint, self.backend, ropes)
                memory.release()

        if not fuse_branches or not self.backend.on_cpu_kernels:
            return BranchList(read())
        if unknown := first_unsupported(self.config, Target.FUSED_CPU_DECODER):
            outcome = "Running one op at a time, which is slower."
            self.backend.fall_back(outcome, f"The fused CPU decoder does not support {unknown}.")
            return BranchList(read())
        return fuse_if_possible(read, self.backend, ropes)

    def new_cache(self, slots: int = 1) -> Cache:
        states = self.branches.new_states(self.capacity, slots)
        return Cache(
            states,
            slots=slots,
            capacity=self.capacity,
            device=self.backend.device,
            long_rope_after=long_rope_after(self.config, self.capacity),
        )

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """Append a step to the cache, and return float32 logits [len(logit_rows), vocabulary]."""
        cache.begin(step)
        hidden = self.hidden(step, cache)
        cache.commit(step)
        if hidden.shape[0] == 0:
            return hidden.new_empty(0, self.config.vocab_size, dtype=torch.float32)
        return self.logits(hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embedding.rows(tokens)
        scale = self.config.embedding_scale
        return x if scale == 1 else self.backend.ops.rescale(x, scale, 0.0)

    def hidden(self, step: Step, cache: Cache) -> Tensor:
        """Return the last residual stream at the step's `logit_rows`.

        This updates the cache's states but not its record of them, so it can be traced and replayed.
        """
        if cache.streams is None:
            return self._run_branches(step, cache)
        streams = self._run_branches(replace(step, logit_rows=ALL_ROWS), cache)
        cache.store_streams(step, streams)
        return step.select(streams)

    def _run_branches(self, step: Step, cache: Cache) -> Tensor:
        x = self.embed(step.tokens)
        if self.block_inputs is None:
            return self.branches(x, step, cache.states)
        return self.branches(x, step, cache.states, self.block_inputs(step.tokens, x))

    def uncast_logits(self, hidden: Tensor, preferred: torch.dtype | None = None) -> Tensor:
        """Return the logits in the activations' dtype, or in `preferred` where that takes no further op."""
        if self.head.fuses_norm(hidden):
            logits = self.head(hidden, norm=self.norm.for_product(), out_dtype=preferred)
        else:
            logits = self.head(self.norm(hidden))
        scale = self.config.logit_scale
        softcap = self.config.logit_softcap
        if scale == 1 and not softcap:
            return logits
        return self.backend.ops.rescale(logits, scale, softcap)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits in float32. On a GPU's ops, this can be recorded."""
        logits = self.uncast_logits(hidden, torch.float32)
        return gpu_ops.to_float32(logits) if self.backend.ops is gpu_ops else logits.float()


class SingleSequence(nn.Module):
    """A decoder and slot 0 of a cache, behind `forward(tokens, input_pos)`.

    The caller gives the positions, and may go back to any of them. With a recurrent mixer, that
    takes a backend that keeps its inputs by position, or else a return to position 0 on plain torch.
    A .pte is traced from this, and verification runs it for the logits that an artifact should give.
    """

    def __init__(self, decoder: Decoder, cache: Cache | None = None, long_rope: bool = False) -> None:
        super().__init__()
        self.decoder = decoder
        self.cache = cache or decoder.new_cache()
        self.spans = (Span(long_rope=long_rope),)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Take tokens [1, S] at the consecutive input_pos [S], and return the last logits [1, vocabulary]."""
        step = Step(tokens, input_pos, logit_rows=LAST_ROW, spans=self.spans)
        return self.decoder.logits(self.decoder.hidden(step, self.cache))
