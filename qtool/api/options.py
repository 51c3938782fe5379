"""Every option, declared once with its type, default, bounds and help.

The verbs take these as their keywords, and `qtool/cli/options.py` makes the flags from them. They are
TypedDicts, so that a program's type checker knows each verb's keywords.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, cast, get_args, get_type_hints

from qtool.errors import InputError
from qtool.formats.consumers import CONSUMERS
from qtool.formats.manifest import DEFAULT_MAX_KL
from qtool.formats.names import FORMATS
from qtool.system.output import user_path
from qtool.system.progress import Progress, silent

Name = str | os.PathLike[str]
Names = Name | Sequence[Name] | None
Spec = Name | Mapping[str, Any]
Texts = str | Sequence[str] | None
Arguments = Mapping[str, Any] | None
Tools = Name | Sequence[Mapping[str, Any]] | None

_MOST_WORKERS = 1024  # More threads or ranks than this are taken for a typing mistake.
MOST_SLOTS = 256

_Options = TypeVar("_Options")


@dataclass(frozen=True)
class Option:
    """All of a declaration but the type. An option with a `least` value is a whole number."""

    help: str
    default: Any = None
    least: int | None = None
    most: int | None = None


class FindOptions(TypedDict, total=False):
    """These find a model and read its config."""

    revision: Annotated[str | None, Option("A branch, tag or commit on the Hub.")]
    token: Annotated[str | None, Option("For gated and private models. Default: $HF_TOKEN.")]
    params_path: Annotated[
        Name | None, Option("A params.json or config.json, where the checkpoint has none.")
    ]
    trust_remote_code: Annotated[
        bool, Option("Run the model's own Python code, which could do anything.", default=False)
    ]
    progress: Annotated[
        Progress, Option("Called with a task, its steps done, and its steps.", default=silent)
    ]


class _Reading(TypedDict, total=False):
    calibration: Annotated[
        Names, Option("A text, JSON, CSV or Parquet file; repeatable. Default: the shipped corpus.")
    ]
    dtype: Annotated[str | None, Option("float32, float16, bfloat16 or fast. Default: the checkpoint's own.")]
    device: Annotated[str | None, Option("cpu, cuda, cuda:N, xpu, mps or fast. Default: the best present.")]
    threads: Annotated[
        int | None, Option("CPU threads. Default: one for each core.", least=1, most=_MOST_WORKERS)
    ]
    adapter: Annotated[Name | None, Option("A LoRA adapter to merge, from PEFT or torchtune.")]
    tokenizer_path: Annotated[
        Name | None, Option("A tokenizer file or folder to use in place of the model's.")
    ]


class _Gating(TypedDict, total=False):
    max_kl: Annotated[
        float | None,
        Option("Exit 4 if the KL from the original is over this; none for no limit.", default=DEFAULT_MAX_KL),
    ]


class _Splitting(TypedDict, total=False):
    tensor_parallel: Annotated[
        int | None, Option("Split the model among so many ranks.", least=1, most=_MOST_WORKERS)
    ]


class _Writing(TypedDict, total=False):
    size: Annotated[
        int | str | None, Option("Write the closest model that is no larger than this, such as 900MB.")
    ]
    consumer: Annotated[
        str | None, Option(f"The program that will run it, which picks the format: {', '.join(CONSUMERS)}.")
    ]
    force: Annotated[bool, Option("Replace the output if it exists.", default=False)]
    text_only: Annotated[bool, Option("Leave out the towers for images and sound.", default=False)]
    strict: Annotated[bool, Option("Exit 4 rather than use a weaker method for any layer.", default=False)]
    # The flag of an option that is on by default turns it off, and the help is the flag's.
    verify: Annotated[bool, Option("Do not run the result to measure and check it.", default=True)]
    batch_size: Annotated[int, Option("Calibration sequences to run at a time.", default=2, least=1)]
    seed: Annotated[int, Option("Chooses the calibration text.", default=0)]
    max_memory: Annotated[
        int | str | None, Option("A cap such as 20GiB: on the GPU if one works, else on the host.")
    ]
    devices: Annotated[
        int | None, Option("Calibrate on so many GPUs, or CPU processes.", least=1, most=_MOST_WORKERS)
    ]


class _Converting(TypedDict, total=False):
    format: Annotated[str | None, Option(f"{', '.join(FORMATS)}. Default: the output's suffix, else so.")]
    max_seq_length: Annotated[int | None, Option("The cache's length. Default: 2048.", least=1)]
    header: Annotated[Name | None, Option("Also write the header of a .so's C interface, such as qtool.h.")]


class _Running(TypedDict, total=False):
    quant: Annotated[
        Spec | None, Option("The spec: inline JSON, a file, - for stdin, or a name such as q4_k_m.")
    ]
    max_seq_length: Annotated[int | None, Option("The most tokens that the cache holds.", least=1)]


class _Speculating(TypedDict, total=False):
    speculate: Annotated[
        str | Path | None,
        Option("What drafts tokens: lookup, off, mtp or a smaller model. Default: lookup, on a CPU."),
    ]


class SamplingOptions(TypedDict, total=False):
    """These shape an answer, in `generate` and in a chat."""

    system: Annotated[str | None, Option("A system message for the chat template.")]
    temperature: Annotated[
        float | None,
        Option("0 takes the likeliest token. Default: 0, or 0.8 beside another sampling option."),
    ]
    top_k: Annotated[int | None, Option("Sample among this many likeliest tokens.")]
    top_p: Annotated[float | None, Option("Sample among the likeliest tokens that hold this probability.")]
    min_p: Annotated[
        float | None,
        Option("Sample among the tokens with at least this share of the likeliest one's chance."),
    ]
    seed: Annotated[int | None, Option("Makes sampling repeatable.")]
    repetition_penalty: Annotated[
        float | None, Option("Above 1, makes each token of the prompt and the answer less likely to recur.")
    ]
    presence_penalty: Annotated[float | None, Option("Taken from the logit of each token in the answer.")]
    frequency_penalty: Annotated[float | None, Option("The same, for each time that the answer has it.")]
    stop: Annotated[Texts, Option("End the answer just before this text; repeatable.")]
    json_schema: Annotated[Spec | None, Option("Hold the answer to the JSON schema in this file.")]
    template_args: Annotated[
        Arguments, Option("For the chat template, such as enable_thinking=false; repeatable.")
    ]


class _Completing(TypedDict, total=False):
    chat: Annotated[bool, Option("Put the prompt in the model's chat template.", default=False)]
    max_new_tokens: Annotated[int, Option("The most tokens to generate.", default=200, least=1)]
    tools: Annotated[Tools, Option("A JSON file that lists the functions which the answer may call.")]
    logprobs: Annotated[
        int | None, Option("Give each token's log-probability, with so many likeliest tokens.", least=0)
    ]


class _Repeating(TypedDict, total=False):
    num_samples: Annotated[int, Option("How many completions to generate.", default=1, least=1)]


class _Batching(TypedDict, total=False):
    slots: Annotated[int | None, Option("How many answers run at once.", least=1, most=MOST_SLOTS)]


class _Scoring(TypedDict, total=False):
    seq_length: Annotated[
        int | None, Option("Tokens in a window. Default: 512, and 4096 for tasks.", least=2)
    ]
    limit: Annotated[
        int | None, Option("Score this many windows of each text, and examples of each task.", least=1)
    ]
    max_kl: Annotated[float | None, Option("Exit 4 if KL from the reference is over this.")]
    max_ppl_ratio: Annotated[
        float | None, Option("Exit 4 if perplexity is over this many times the reference's.")
    ]
    report: Annotated[Name | None, Option("Write an HTML page with plots and samples.")]
    prompts: Annotated[Texts, Option("For a sample in the report; repeatable.")]
    force: Annotated[bool, Option("Replace the report if it exists.", default=False)]
    tasks: Annotated[Texts, Option("lm-eval's tasks to run.")]
    include_path: Annotated[Name | None, Option("A folder of your own lm-eval tasks.")]
    num_fewshot: Annotated[
        int | None, Option("Solved examples before each question. Default: the task's own.", least=0)
    ]


class _Comparing(TypedDict, total=False):
    text: Annotated[
        Names, Option("Text, JSON, CSV or Parquet to score; repeatable. Default: a short text of qtool's.")
    ]
    seq_length: Annotated[int | None, Option("Tokens in a window of a text. Default: 512.", least=2)]
    limit: Annotated[int | None, Option("Score this many windows of each text.", least=1)]
    format: Annotated[
        str | None, Option("What to write each spec as. Default: gguf for llama.cpp's names, else a folder.")
    ]
    keep: Annotated[Name | None, Option("Keep each spec's output in this folder.")]
    report: Annotated[Name | None, Option("Write an HTML page that plots KL against size.")]
    force: Annotated[bool, Option("Replace the report and the kept outputs if they exist.", default=False)]


class QuantizeOptions(_Writing, _Gating, _Reading, FindOptions):
    """The keywords of `quantize`."""


class ExportOptions(_Converting, _Splitting, QuantizeOptions):
    """The keywords of `export`."""


class LoadOptions(_Running, _Gating, _Splitting, _Reading, FindOptions):
    """The keywords that say how a model is loaded to run."""


class ModelOptions(_Speculating, LoadOptions):
    """The keywords that say how a model is loaded to generate."""


class LoadedModelOptions(_Batching, ModelOptions):
    """The keywords of `load`."""


class StreamOptions(_Completing, SamplingOptions, ModelOptions):
    """The keywords of `stream`."""


class GenerateOptions(_Repeating, StreamOptions):
    """The keywords of `generate`."""


class BatchOptions(_Batching, GenerateOptions):
    """The keywords of `generate_batch`."""


class EvaluateOptions(_Scoring, _Running, _Splitting, _Reading, FindOptions):
    """The keywords of `evaluate`. Its `max_kl` is a limit on the user's text, and not on loading."""


class CompareOptions(_Comparing, _Reading, FindOptions):
    """The keywords of `compare`."""


class Declaration(NamedTuple):
    type: Any
    option: Option


@functools.cache
def declared(kind: type) -> dict[str, Declaration]:
    """Return the declaration of each option of one of these classes, by its keyword."""
    hints = get_type_hints(kind, include_extras=True)
    return {keyword: Declaration(*get_args(hint)) for keyword, hint in hints.items()}


def with_defaults(kind: type[_Options], given: Mapping[str, Any]) -> _Options:
    """Check the given keywords and their bounds, and return them with the default of every other one."""
    declarations = declared(cast(type, kind))
    for keyword, value in given.items():
        if keyword not in declarations:
            raise TypeError(f"got an unexpected keyword argument '{keyword}'")
        _, option = declarations[keyword]
        if option.least is not None:
            check_count(keyword, value, least=option.least, most=option.most)
    defaults = {keyword: option.default for keyword, (_, option) in declarations.items()}
    # None asks for the default too, except where it has a meaning of its own.
    chosen = {keyword: value for keyword, value in given.items() if value is not None or keyword == "max_kl"}
    return cast(_Options, defaults | chosen)


def only(kind: type[_Options], given: Mapping[str, Any]) -> _Options:
    """Return those of the given options that `kind` declares."""
    keywords = declared(cast(type, kind))
    return cast(_Options, {keyword: value for keyword, value in given.items() if keyword in keywords})


def check_count(keyword: str, count: object, *, least: int, most: int | None = None) -> None:
    """Refuse a bad count from a program. The command line's parser has refused its own already."""
    if count is None:
        return
    if type(count) is not int or count < least:
        raise InputError(f"{keyword} is {count!r}. Give a whole number from {least}.")
    if most is not None and count > most:
        raise InputError(f"{keyword} is {count}. Give a whole number up to {most}.")


def paths(names: Names) -> list[Path]:
    """Return the paths of no file, one file or several."""
    if isinstance(names, str | os.PathLike):
        return [user_path(names)]
    return [user_path(name) for name in names or ()]


def optional_path(name: Name | None) -> Path | None:
    return None if name is None else user_path(name)


def as_typed(name: Name) -> str:
    """Return a name as a user would type it. A Path is never an alias, a Hub id or a preset."""
    return name if isinstance(name, str) else str(user_path(name).absolute())
