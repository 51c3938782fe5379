"""The real model that the tests use, from the Hugging Face Hub.

A mirror of the Hub may serve a model's files and yet be unable to list them. So the files are fetched by
name, as transformers does, and only a test of `qtool download` needs the listing.
"""

import functools
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


@functools.cache
def fetch(weights=True):
    """Put the model in the Hub's cache, where qtool finds it by its name, and return its folder."""
    names = [*_SMALL_FILES, "model.safetensors"] if weights else _SMALL_FILES
    [folder] = {Path(hf_hub_download(NAME, name)).parent for name in names}
    return folder


@functools.cache
def why_it_cannot_be_listed():
    """Return the Hub's refusal, or None. Hugging Face's own client asks, so no fault of qtool counts."""
    api = HfApi()
    try:
        commit = api.model_info(NAME, revision="main").sha
        list(api.list_repo_tree(NAME, revision=commit, recursive=True))
    except HfHubHTTPError as error:
        status = error.response.status_code
        return f"The Hub, or its mirror, answers {status} when huggingface_hub lists the files of {NAME}."
    return None
