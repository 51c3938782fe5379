"""The steps that run the whole model as `qtool generate` does: decoding, longer steps, and a profile."""

import functools
import random
from collections.abc import Sequence
from functools import partial
from statistics import median

import clock
import token_profile
import torch
from drawn_model import OpenedDrawnModel, describe
from machine import share_of_bandwidth
from setting import Rows, Setting, Step, checked_distance, find
from workers import Case

from qtool.kernels import Backend
from qtool.kernels.gpu import optimizations
from qtool.models.config import EMBEDDING
from qtool.models.decoder import Decoder
from qtool.models.state_size import state_bytes
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.replay.recording import token_launches
from qtool.runtime.runners.base import EagerRunner, Runner
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.runtime.sampling import GREEDY, Sampling

AS_SHIPPED = "nothing"
SLOTS = 16
_SWITCHES = {
    AS_SHIPPED: (),
    **{name: (name,) for name in optimizations.NAMES},
    "everything": optimizations.NAMES,
}
_SAMPLINGS = {
    "greedy": GREEDY,
    "top-k 50": Sampling(temperature=0.8, top_k=50, seed=0),
    "top-p 0.95": Sampling(temperature=0.8, top_p=0.95, seed=0),
}
_REPEATS = 3
_PROFILED_TOKENS = 4


def lengths(setting: Setting) -> tuple[int, int]:
    """Return how many tokens are in the prompt, and how many follow it. These are `qtool bench`'s."""
    return (24, 20) if setting.tiny else (512, 128)


@functools.cache
def _model(setting: Setting) -> OpenedDrawnModel:
    return OpenedDrawnModel(setting.config, setting.device)


@functools.lru_cache(maxsize=1)
def _runner(setting: Setting, switched_off: str, slots: int) -> Runner:
    """This belongs inside `optimizations.disabled`, as does all use of the runner."""
    return _model(setting).load(sum(lengths(setting)), slots=slots)


def _ids(runner: Runner, count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(runner.vocab_size), k=count)


def _bytes_a_token(setting: Setting) -> int:
    """Return the size of the weights that a token reads, and of the cache halfway through the answer."""
    model = _model(setting).pretrained
    weights = sum(
        model.checkpoint.bytes_of(name) for name in model.checkpoint if name != f"{EMBEDDING}.weight"
    )
    prompt_tokens, new_tokens = lengths(setting)
    return weights + state_bytes(model.config, prompt_tokens + new_tokens // 2, kv_itemsize=2, rings=False)


def _decode(setting: Setting, switched_off: str, sampling: str) -> dict:
    prompt_tokens, new_tokens = lengths(setting)
    with optimizations.disabled(*_SWITCHES[switched_off]):
        runner = _runner(setting, switched_off, slots=1)
        engine = Engine(runner, _model(setting).tokenizer)
        prompts = [_ids(runner, prompt_tokens, seed) for seed in range(_REPEATS + 1)]
        runner.cache.clear()
        _warm_up, *runs = [
            engine.complete(Request(prompt, new_tokens, _SAMPLINGS[sampling], stop_ids=()))
            for prompt in prompts
        ]
        launches = len(token_launches(runner.decoder)) if isinstance(runner, GraphRunner) else None
    rate = median(run.tokens_per_second for run in runs)
    return {
        "decode tokens/s": rate,
        "prefill tokens/s": prompt_tokens / median(run.seconds_to_first_token for run in runs),
        "GB/s": _bytes_a_token(setting) * rate / 1e9,
        "launches": launches,
        "kernels": ", ".join(runner.kernels),
        "given up": ", ".join(optimizations.given_up()),
        **describe(_model(setting).pretrained.schemes),
    }


def as_shipped(rows: Rows) -> dict | None:
    return find(rows, "decode", **{"switched off": AS_SHIPPED, "sampling": "greedy"})


def _what_it_costs(row: dict, rows: Rows) -> dict:
    columns = share_of_bandwidth(row, rows)
    if usual := as_shipped(rows):
        columns["us lost a token"] = 1e6 / row["decode tokens/s"] - 1e6 / usual["decode tokens/s"]
        columns["prefill's time, times"] = usual["prefill tokens/s"] / row["prefill tokens/s"]
    return columns


def decode(setting: Setting) -> Step:
    """The first row comes again after the switches, where it shows how far a figure moves by chance."""
    # If the first case hangs, the next one still gives a figure, since it has everything switched off.
    choices = [(name, "greedy") for name in (AS_SHIPPED, *reversed(_SWITCHES))]
    choices += [(AS_SHIPPED, sampling) for sampling in _SAMPLINGS if sampling != "greedy"]
    cases = [
        Case({"switched off": name, "sampling": sampling}, partial(_decode, setting, name, sampling))
        for name, sampling in choices
    ]
    return Step(cases, compare=_what_it_costs, case_seconds=35)


def _time_step(setting: Setting, tokens: int, of: str) -> dict:
    prompt_tokens, new_tokens = lengths(setting)
    runner = _runner(setting, AS_SHIPPED, slots=SLOTS)
    prompt = _ids(runner, prompt_tokens)
    for slot in range(SLOTS):
        runner.logits_after(prompt, slot)
    ids = _ids(runner, tokens)

    def check_draft() -> None:
        runner.logits_along([*prompt, ids[0]], draft=ids[1:])

    def serve_slots() -> None:
        runner.run(runner.cache.step({slot: [token] for slot, token in enumerate(ids)}))

    work = check_draft if of == "a draft" else serve_slots
    taken = clock.wall_milliseconds(work, setting.device, repeats=new_tokens // 8)
    return {"ms": taken, "tokens/s": tokens / taken * 1e3}


def _over_one_token(row: dict, rows: Rows) -> dict:
    one = find(rows, "steps", of=row["of"], tokens=1)
    return {"time over one token's": row["ms"] / one["ms"]} if one else {}


def steps(setting: Setting) -> Step:
    cases = [
        Case({"of": of, "tokens": tokens}, partial(_time_step, setting, tokens, of))
        for of in ("a draft", "slots")
        for tokens in (1, 2, 3, 4, 6, 8, 12, SLOTS)
    ]
    return Step(cases, compare=_over_one_token, case_seconds=40)


def _profile(setting: Setting, switched_off: str) -> list[dict]:
    prompt_tokens, new_tokens = lengths(setting)
    with optimizations.disabled(*_SWITCHES[switched_off]):
        runner = _runner(setting, switched_off, slots=1)
        engine = Engine(runner, _model(setting).tokenizer)
        engine.submit(engine.prepare(Request(_ids(runner, prompt_tokens), new_tokens, stop_ids=())))

        def some_tokens() -> None:
            for _ in range(_PROFILED_TOKENS):
                engine.step()

        some_tokens()
        spans = token_profile.record(some_tokens, setting.device)
        program = token_launches(runner.decoder) if isinstance(runner, GraphRunner) else []
    return token_profile.by_kernel(spans, program, tokens=_PROFILED_TOKENS)


def profile(setting: Setting) -> Step:
    """Without dependent launch no kernels overlap, so the second profile has each kernel's whole time."""
    return Step(
        [
            Case({"switched off": name}, partial(_profile, setting, name), spoils_process=True)
            for name in (AS_SHIPPED, "dependent-launch")
        ]
    )


def _all_kinds_of_step(runner: Runner, prompt: Sequence[int]) -> torch.Tensor:
    """Return the logits of a prompt, of single tokens, of drafts, and of several slots together."""
    logits = [runner.logits_after(prompt[:end]).cpu() for end in range(len(prompt) - 2, len(prompt) + 1)]
    for draft_tokens in (1, 4, SLOTS - 1):
        logits += [row.cpu() for row in runner.logits_along(prompt, draft=prompt[:draft_tokens])]
    slots = range(1, len(runner.cache.slots))
    for slot in slots:
        runner.logits_after(prompt[:-slot], slot)
    for count in (2, len(slots)) if slots else ():
        logits += runner.run(runner.cache.step({slot: [prompt[slot]] for slot in slots[:count]})).cpu()
    return torch.stack(logits)


def _check_decoder(setting: Setting, switched_off: str) -> dict:
    is_whole = switched_off == AS_SHIPPED  # The others save memory, since they run side by side.
    config = setting.config | {"num_hidden_layers": 2}
    config["vocab_size"] = config["vocab_size"] if is_whole else min(config["vocab_size"], 8192)
    model = OpenedDrawnModel(config, setting.device)
    capacity = sum(lengths(setting))
    slots = SLOTS if is_whole else 1
    plain_backend = Backend(setting.device, torch.bfloat16, own_kernels=False)
    plain = EagerRunner(Decoder(model.pretrained, plain_backend, capacity), slots)
    prompt = _ids(plain, lengths(setting)[0] + 2)
    with optimizations.disabled(*_SWITCHES[switched_off]):
        runner = model.load(capacity, slots=slots)
        logits = _all_kinds_of_step(runner, prompt)
    # Both sides round to bf16, at each of many steps.
    distance = checked_distance(logits, _all_kinds_of_step(plain, prompt), slack=2)
    return {"distance from plain torch": distance, "kernels": ", ".join(runner.kernels)}


def decoders(setting: Setting) -> Step:
    """Two blocks of the true width. This also compiles the kernels that the timed steps use."""
    check = partial(_check_decoder, setting)
    return Step([Case({"switched off": name}, partial(check, name), may_warn=False) for name in _SWITCHES])
