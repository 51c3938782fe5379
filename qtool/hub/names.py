"""Telling what a model's name means: an alias, a Hub id or a local path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from qtool.errors import InputError, option, suggestion
from qtool.hub.aliases import ALIASES, TORCHCHAT_IDS, TORCHCHAT_STORIES
from qtool.system.output import check_unicode

COMMIT = re.compile(r"[0-9a-f]{40}")
# A Hub id is OWNER/NAME, with no `--` or `..` in it. Each part starts and ends with a letter, digit or `_`.
HUB_ID = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_SUFFIXES = (".so", ".pt2", ".pte", ".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json")


@dataclass(frozen=True)
class Source:
    """A model on this machine, and where it came from."""

    path: Path
    name: str
    """The Hub id, or a local path's last part. It reveals no folder, so manifests and outputs may use it."""
    revision: str | None
    """The commit, for a model from the Hub."""


def folder_name(repo: str, kind: str = "model") -> str:
    """Return what the Hub cache calls a repository's folder."""
    return f"{kind}s--" + repo.replace("/", "--")


def repo_name(folder: Path) -> str:
    return folder.name.partition("--")[2].replace("--", "/")


def looks_like_path(model: str) -> bool:
    return (
        model.startswith((".", "/", "~"))
        or model.lower().endswith(("/", *_FILE_SUFFIXES))
        or model.count("/") > 1
        or "\\" in model
    )


def local(model: str) -> Source | None:
    """Return the file or folder of this name, if there is one."""
    # This uses os.path because pathlib raises on an unknown ~user and on a name too long for the file system.
    expanded = os.path.expanduser(model)  # noqa: PTH111
    if not os.path.exists(expanded):  # noqa: PTH110
        return None
    path = Path(expanded)
    # A file's link is kept: in the Hub cache its target has neither its name nor config.json beside it.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    check_unicode(path)
    repo = path.parent.parent
    is_in_hub_cache = path.parent.name == "snapshots" and repo.name.startswith("models--")
    if is_in_hub_cache and COMMIT.fullmatch(path.name):
        return Source(path, repo_name(repo), path.name)
    return Source(path, path.name, None)


def hub_id(model: str) -> str:
    """Return the repository that an alias or Hub id names."""
    if model.lower() in ALIASES:
        return ALIASES[model.lower()]
    if model.lower() in TORCHCHAT_IDS:
        return TORCHCHAT_IDS[model.lower()]
    if model.lower() in TORCHCHAT_STORIES:
        file = model.lower().removesuffix("m") + "M.pt"
        raise InputError(
            f"{model} is torchchat's name for a file that has no tokenizer beside it. Fetch it with "
            f"'hf download karpathy/tinyllamas {file}', name that file, and give Llama 2's tokenizer.model "
            f"to {option('tokenizer_path')}."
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
    """Return the revision to use. It becomes a file's name in the cache, so git must allow it."""
    if revision is None:
        return "main"
    if any(part in ("", ".", "..") for part in revision.split("/")) or re.search(r"[\0- \\:]", revision):
        raise InputError(f"'{revision}' is not a revision. Give a branch, a tag or a commit hash.")
    return revision
