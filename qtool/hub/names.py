"""What a model's name means: an alias, a Hub id or a local path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from qtool.errors import InputError, suggestion
from qtool.system.output import check_unicode

# Each alias has an instruct model and, where one is published, a base model under ALIAS-base.
_FAMILIES: dict[str, tuple[str, str | None]] = {
    "llama2": ("meta-llama/Llama-2-7b-chat-hf", "meta-llama/Llama-2-7b-hf"),
    "llama2-13b": ("meta-llama/Llama-2-13b-chat-hf", "meta-llama/Llama-2-13b-hf"),
    "llama2-70b": ("meta-llama/Llama-2-70b-chat-hf", "meta-llama/Llama-2-70b-hf"),
    "llama3": ("meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Meta-Llama-3-8B"),
    "llama3-70b": ("meta-llama/Meta-Llama-3-70B-Instruct", "meta-llama/Meta-Llama-3-70B"),
    "llama3.1": ("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B"),
    "llama3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.1-70B"),
    "llama3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B"),
    "llama3.2-3b": ("meta-llama/Llama-3.2-3B-Instruct", "meta-llama/Llama-3.2-3B"),
    "llama3.3-70b": ("meta-llama/Llama-3.3-70B-Instruct", None),
    "mistral": ("mistralai/Mistral-7B-Instruct-v0.2", "mistralai/Mistral-7B-v0.1"),
    "mistral-v0.3": ("mistralai/Mistral-7B-Instruct-v0.3", "mistralai/Mistral-7B-v0.3"),
    **{
        f"qwen2.5-{size.lower()}": (f"Qwen/Qwen2.5-{size}-Instruct", f"Qwen/Qwen2.5-{size}")
        for size in ("0.5B", "1.5B", "3B", "7B", "14B", "32B", "72B")
    },
    **{
        f"qwen3-{size.lower()}": (f"Qwen/Qwen3-{size}", f"Qwen/Qwen3-{size}-Base")
        for size in ("0.6B", "1.7B", "4B", "8B", "14B")
    },
    "qwen3-32b": ("Qwen/Qwen3-32B", None),
    **{
        f"smollm2-{size.lower()}": (f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"HuggingFaceTB/SmolLM2-{size}")
        for size in ("135M", "360M", "1.7B")
    },
}

ALIASES: dict[str, str] = {alias: instruct for alias, (instruct, _) in _FAMILIES.items()}
ALIASES |= {f"{alias}-base": base for alias, (_, base) in _FAMILIES.items() if base}
ALIASES |= {  # torchchat's other names, with its meanings
    "codellama": "meta-llama/CodeLlama-7b-Python-hf",
    "codellama-7b": "meta-llama/CodeLlama-7b-Python-hf",
    "codellama-34b": "meta-llama/CodeLlama-34b-Python-hf",
    "deepseek-r1:8b": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
    "granite-code": "ibm-granite/granite-3b-code-instruct-128k",
    "granite-code-3b": "ibm-granite/granite-3b-code-instruct-128k",
    "granite-code-8b": "ibm-granite/granite-8b-code-instruct-128k",
    "granite3": "ibm-granite/granite-3.0-2b-instruct",
    "granite3-2b": "ibm-granite/granite-3.0-2b-instruct",
    "granite3-8b": "ibm-granite/granite-3.0-8b-instruct",
    "granite3.1": "ibm-granite/granite-3.1-2b-instruct",
    "granite3.1-2b": "ibm-granite/granite-3.1-2b-instruct",
    "granite3.1-8b": "ibm-granite/granite-3.1-8b-instruct",
    "llama2-7b": ALIASES["llama2-base"],
    "llama2-chat": ALIASES["llama2"],
    "llama2-7b-chat": ALIASES["llama2"],
    "llama2-13b-chat": ALIASES["llama2-13b"],
    "llama2-70b-chat": ALIASES["llama2-70b"],
    "llama3-chat": ALIASES["llama3"],
    "llama3-instruct": ALIASES["llama3"],
    "llama3-1b-guard": "meta-llama/Llama-Guard-3-1B",
    "llama3.1-tune": ALIASES["llama3.1"],
    "llama3.1-chat-tune": ALIASES["llama3.1"],
    "llama3.1-instruct-tune": ALIASES["llama3.1"],
    "llama3.1-70b-tune": ALIASES["llama3.1-70b"],
    "llama3.2-1b-guard": "meta-llama/Llama-Guard-3-1B",
    "llama3.1-chat": ALIASES["llama3.1"],
    "llama3.1-instruct": ALIASES["llama3.1"],
    "llama3.2-1b-chat": ALIASES["llama3.2-1b"],
    "llama3.2-1b-instruct": ALIASES["llama3.2-1b"],
    "llama3.2-3b-chat": ALIASES["llama3.2-3b"],
    "llama3.2-3b-instruct": ALIASES["llama3.2-3b"],
    "mistral-7b": ALIASES["mistral"],
    "mistral-7b-instruct": ALIASES["mistral"],
    "mistral-7b-v01-base": ALIASES["mistral-base"],
    "mistral-7b-v01-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    "open-llama": "openlm-research/open_llama_7b",
    "open-llama-7b": "openlm-research/open_llama_7b",
}

# torchchat also takes its table's keys. These ones are not the ids of the repositories that it fetches.
_TORCHCHAT_IDS = {
    "meta-llama/meta-llama-3.1-8b-instruct-tune": ALIASES["llama3.1"],
    "meta-llama/meta-llama-3.1-70b-instruct-tune": ALIASES["llama3.1-70b"],
    "meta-llama/meta-llama-3.2-1b": ALIASES["llama3.2-1b-base"],
    "meta-llama/meta-llama-3.2-1b-instruct": ALIASES["llama3.2-1b"],
    "meta-llama/meta-llama-3.2-3b": ALIASES["llama3.2-3b-base"],
    "meta-llama/meta-llama-3.2-3b-instruct": ALIASES["llama3.2-3b"],
}
_TORCHCHAT_VISION = (
    "llama3.2-11b",
    "llama3.2-11b-base",
    "llama-3.2-11b-vision",
    "llama-3.2-11b-vision-base",
    "llama-3.2-mm",
)
_TORCHCHAT_STORIES = ("stories15m", "stories42m", "stories110m")

COMMIT = re.compile(r"[0-9a-f]{40}")
HUB_ID = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_SUFFIXES = (".so", ".pt2", ".pte", ".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json")


@dataclass(frozen=True)
class Source:
    """A model on this machine, and where it came from."""

    path: Path
    name: str
    """The Hub id, or the last component of a local path: fit for manifests and output names."""
    revision: str | None
    """The commit, for a model from the Hub."""


def folder_name(repo: str, kind: str = "model") -> str:
    """What the Hub cache calls a repository's folder."""
    return f"{kind}s--" + repo.replace("/", "--")


def repo_name(folder: Path) -> str:
    return folder.name.partition("--")[2].replace("--", "/")


def looks_like_path(model: str) -> bool:
    return (
        model.startswith((".", "/", "~"))
        or model.lower().endswith(("/", *_SUFFIXES))
        or model.count("/") > 1
        or "\\" in model
    )


def local(model: str) -> Source | None:
    """The file or folder of this name, if there is one."""
    # os.path, because pathlib raises on an unknown ~user and on a name too long for the file system.
    expanded = os.path.expanduser(model)  # noqa: PTH111
    if not os.path.exists(expanded):  # noqa: PTH110
        return None
    path = Path(expanded)
    # A file's link is kept: in the Hub cache its target has neither its name nor config.json beside it.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    check_unicode(path)
    repo = path.parent.parent
    if COMMIT.fullmatch(path.name) and path.parent.name == "snapshots" and repo.name.startswith("models--"):
        return Source(path, repo_name(repo), path.name)
    return Source(path, path.name, None)


def hub_id(model: str) -> str:
    """The repository that an alias or Hub id names."""
    if model.lower() in ALIASES:
        return ALIASES[model.lower()]
    if model.lower() in _TORCHCHAT_IDS:
        return _TORCHCHAT_IDS[model.lower()]
    if model.lower() in _TORCHCHAT_VISION:
        raise InputError(
            f"{model} is torchchat's name for Llama 3.2 Vision, an architecture that qtool does not know. "
            "Use llama3.1, the text model that it was built on."
        )
    if model.lower() in _TORCHCHAT_STORIES:
        file = f"{model.lower()[:-1]}M.pt"
        raise InputError(
            f"{model} is torchchat's name for a file that has no tokenizer beside it. Fetch it with "
            f"'hf download karpathy/tinyllamas {file}', name that file, and give Llama 2's tokenizer.model "
            "to --tokenizer-path."
        )
    if not model.strip():
        raise InputError(
            "The model's name is empty. Give a path, an alias or a Hub id, as OWNER/NAME. "
            "If it comes from a variable, check that the variable is set."
        )
    if "://" in model:
        raise InputError("A URL does not name a model. Give its Hub id, as OWNER/NAME.")
    if looks_like_path(model):
        raise InputError(f"{model} does not exist. Check the path, or give an alias or a Hub id.")
    if HUB_ID.fullmatch(model):
        return model
    near = "" if "/" in model else suggestion(model.lower(), ALIASES)
    raise InputError(
        f"'{model}' is not a file, a folder, an alias or a Hub id.{near} "
        "A Hub id has the form OWNER/NAME, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def checked_revision(revision: str | None) -> str:
    """The revision to use. It becomes a file's name in the cache, so it must be one that git allows."""
    if revision is None:
        return "main"
    if any(part in ("", ".", "..") for part in revision.split("/")) or re.search(r"[\0- \\:]", revision):
        raise InputError(f"'{revision}' is not a revision. Give a branch, a tag or a commit hash.")
    return revision
