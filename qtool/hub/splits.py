"""Which of a data set's files hold its train split, where its card does not say.

The `datasets` library would call every file of a card's glob "train", the test set included. And once it sees
one file that is named as a split, it passes over those that are not.
"""

import re
from collections.abc import Iterable

from huggingface_hub import DatasetCard, errors

from qtool.hub.client import Client

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|eval(uation)?|dev)(?![a-z])", re.IGNORECASE)


def card_names_splits(client: Client, config: str) -> bool:
    """Return whether the data set's card gives this config's files split by split."""
    try:
        readme = client.api.hf_hub_download(
            client.repo.name, "README.md", repo_type="dataset", revision=client.commit
        )
    except errors.RemoteEntryNotFoundError:
        return False
    for entry in DatasetCard.load(readme).data.get("configs") or []:
        if entry.get("config_name") == config:
            return any(isinstance(files, dict) for files in entry.get("data_files") or [])
    return False


def named_for_training(names: Iterable[str]) -> list[str]:
    """Leave out the files that are named as held out, and prefer those that are named as train."""
    usable = [name for name in names if not _HELD_OUT.search(name)]
    return [name for name in usable if _TRAIN.search(name)] or usable
