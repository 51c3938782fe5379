"""Hub data sets, from a stand-in server."""

import gzip
import json

import pytest
from huggingface_hub import constants

from qtool import hub
from qtool.errors import InputError, UnavailableError
from qtool.hub.splits import train_split
from qtool.models.pretrained import Pretrained
from qtool.quantize.calibration import selection
from tests.helpers import tiny
from tests.helpers.calibration_data import parquet
from tests.helpers.hub_server import MEMBER, STRANGER


def shard(word, rows=20):
    return "".join(json.dumps({"text": f" {word}" * 30}) + "\n" for _ in range(rows)).encode()


def configs(*names, splits=("test", "train", "validation")):
    return [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in splits]}
        for name in names
    ]


@pytest.fixture
def tokenizer(model):
    return Pretrained(model).tokenizer


@pytest.fixture
def choose(tokenizer):
    def run(*tasks, files=(), limit=2, token=None):
        return selection.choose(files, tokenizer, limit, 64, 0, tasks, token)

    return run


@pytest.fixture
def remote(stand_in):
    return stand_in


def test_wikitext_is_the_running_text_of_its_train_split(remote, choose, tmp_path):
    lines = [f" {line} \n" if line else "" for line in tiny.prose()[:9000].splitlines()]
    data = parquet(tmp_path / "a", [{"text": line} for line in lines]).read_bytes()
    names = ("wikitext-103-raw-v1", "wikitext-2-raw-v1")
    files = {f"{name}/{split}-00000-of-00001.parquet": data for name in names for split in ("test", "train")}
    remote.publish("datasets/Salesforce/wikitext", files, card={"configs": configs(*names)})
    (tmp_path / "wiki.train.raw").write_text("".join(line or " \n" for line in lines), encoding="utf-8")
    chosen = choose("wikitext")
    assert chosen.sequences == choose(files=[tmp_path / "wiki.train.raw"]).sequences
    fetched = {path.split("/", 6)[-1] for _, path, _ in remote.requests if "/resolve/" in path}
    assert fetched == {"wikitext-2-raw-v1/train-00000-of-00001.parquet"}
    assert chosen.files == chosen.record()["source"] == ["wikitext"] and not hub.cached()


def test_only_the_files_needed_are_fetched_and_they_serve_offline(remote, choose, monkeypatch):
    files = {f"data/train-{index}.jsonl.gz": gzip.compress(shard(index * "a" + "the")) for index in range(9)}
    remote.publish("datasets/acme/big", files)
    first = choose("acme/big")
    assert list(remote.sent) == ["data/train-0.jsonl.gz"] and first.tokens == 128
    more = choose("acme/big", limit=4)
    assert len(remote.sent) == 2
    remote.requests.clear()
    assert (choose("acme/big"), choose("acme/big", limit=4), remote.requests) == (first, more, [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert choose("acme/big") == first
    with pytest.raises(UnavailableError, match="Unset HF_HUB_OFFLINE"):
        choose("acme/big", limit=99)


def test_a_data_set_shares_the_budget_with_a_file(remote, choose, tmp_path):
    remote.publish("datasets/acme/small", {"rows.jsonl": shard("the")})
    (tmp_path / "mine").write_text(" and" * 640)
    chosen = choose("acme/small", files=[tmp_path / "mine"], limit=4)
    assert chosen.files == ["mine", "acme/small"] and len({row[0] for row in chosen.sequences}) == 2


def test_each_failure_gives_its_cause_and_remedy(remote, choose):
    remote.publish("datasets/acme/gated", {"train.jsonl": shard("the")}, access="gated")
    remote.publish("datasets/acme/hollow", {"README.md": b"a"}, card={"configs": configs("en")})
    for task, token, words in [
        ("acme/gated", None, f"gated. Accept its terms at {remote.url}/datasets/acme/gated, then"),
        ("acme/gated", STRANGER, "no access yet"),
        ("acme/absent", None, "not found.* Check the spelling"),
        ("acme/hollow", None, "no train split.* --calibration"),
        ("wikitxt", None, "Did you mean 'wikitext'"),
        ("../rows.jsonl", None, "a local file goes after --calibration"),
    ]:
        with pytest.raises(InputError, match=words):
            choose(task, token=token)
    assert choose("acme/gated", token=MEMBER).tokens == 128
    remote.status = 200
    with pytest.raises(UnavailableError, match="did not answer as a Hub"):
        choose("acme/other")
    remote.stop()
    with pytest.raises(UnavailableError, match=r"Cannot reach .* Check the network"):
        choose("acme/other")


FILES = [
    *(f"{name}/{split}-0.parquet" for name in ("en", "de") for split in ("test", "train", "validation")),
    "chat/train_sft-0.parquet",
    "chat/test_sft-0.parquet",
    "latest/contest.jsonl",
    "latest/dev.jsonl",
    "latest/dataset_infos.json",
    "en/../../train-1.parquet",
    "held/test.jsonl",
]


def split(config, card):
    return train_split("a/b", config, card, lambda folder: [f for f in FILES if f.startswith(folder)])


@pytest.mark.parametrize(
    ("config", "card", "name"),
    [
        ("de", configs("en", "de"), "de/train-0.parquet"),
        (None, configs("en"), "en/train-0.parquet"),
        (None, [*configs("en"), configs("de")[0] | {"default": True}], "de/train-0.parquet"),
        (None, configs("chat", splits=("test_sft", "train_sft", "train_gen")), "chat/train_sft-0.parquet"),
        (None, [{"config_name": "default", "data_files": "en/**/*.parquet"}], "en/train-0.parquet"),
        (None, [{"config_name": "default", "data_dir": "de"}], "de/train-0.parquet"),
        ("en", None, "en/train-0.parquet"),
        ("latest", None, "latest/contest.jsonl"),
    ],
)
def test_the_train_split_is_found(config, card, name):
    assert split(config, card) == [name]


@pytest.mark.parametrize(
    ("config", "card", "words"),
    [
        (None, configs("en", "de"), "several configs. Write a/b:CONFIG, with one of en, de"),
        ("eng", configs("en", "de"), "Did you mean 'en'"),
        ("fr", None, "no config 'fr'"),
        (None, configs("en", splits=["test"]), "no train split, only test"),
        ("held", None, "no train split"),
    ],
)
def test_no_other_split_or_config_stands_in(config, card, words):
    with pytest.raises(InputError, match=words):
        split(config, card)


def test_a_data_set_may_be_a_table_whose_column_is_named(remote, choose, tmp_path):
    table = "id,body\n" + f"1,{' the' * 30}\n" * 20
    remote.publish("datasets/acme/table", {"train.csv": table.encode(), "test.csv": b"id,body\n1,held out\n"})
    (tmp_path / "same.jsonl").write_bytes(shard("the"))
    chosen = choose("acme/table#body")
    assert chosen.sequences == choose(files=[tmp_path / "same.jsonl"]).sequences
    assert chosen.record()["source"] == ["acme/table#body"]
