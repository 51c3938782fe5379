"""Hub data sets, from a stand-in server."""

import gzip
import json
import sys

import pytest
from huggingface_hub import constants

from qtool import hub
from qtool.data import read_documents
from qtool.errors import InputError, UnavailableError
from qtool.hub import datasets as hub_datasets
from qtool.models.native import NativeModel
from qtool.quantize.calibration import selection
from tests.helpers import tiny
from tests.helpers.calibration_data import parquet
from tests.helpers.hub_server import MEMBER, STRANGER

SPLITS = ("test", "train", "validation")


def shard(word, rows=20):
    return "".join(json.dumps({"text": f" {word}" * 30}) + "\n" for _ in range(rows)).encode()


def configs(*names, splits=SPLITS):
    return [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in splits]}
        for name in names
    ]


@pytest.fixture
def tokenizer(model):
    return NativeModel(model).tokenizer


@pytest.fixture
def choose(tokenizer):
    def run(*tasks, files=(), limit=2, token=None):
        return selection.choose(files, tokenizer, limit, 64, 0, tasks, token)

    return run


@pytest.fixture
def remote(stand_in):
    return stand_in


@pytest.mark.slow
def test_wikitext_is_the_running_text_of_its_train_split(remote, choose, tmp_path):
    lines = [f" {line} \n" if line else "" for line in tiny.prose()[:9000].splitlines()]
    data = parquet(tmp_path / "a", [{"text": line} for line in lines]).read_bytes()
    names = ("wikitext-103-raw-v1", "wikitext-2-raw-v1")
    held_out = parquet(tmp_path / "b", [{"text": "Held out."}]).read_bytes()
    files = {f"{name}/{split}-00000-of-00001.parquet": held_out for name in names for split in SPLITS}
    files["wikitext-2-raw-v1/train-00000-of-00001.parquet"] = data
    remote.publish("datasets/Salesforce/wikitext", files, card={"configs": configs(*names)})
    (tmp_path / "wiki.train.raw").write_text("".join(line or " \n" for line in lines), encoding="utf-8")
    chosen = choose("wikitext")
    assert chosen.sequences == choose(files=[tmp_path / "wiki.train.raw"]).sequences
    assert not any(path.startswith("/counter") for _, path, _ in remote.requests)
    assert not any("wikitext-103" in path for _, path, _ in remote.requests if path.endswith(".parquet"))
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
    remote.publish("datasets/acme/hollow", {}, card={"configs": configs("en")})
    for task, token, words in [
        ("acme/gated", None, f"gated. Accept its terms at {remote.url}/datasets/acme/gated, then"),
        ("acme/gated", STRANGER, "no access yet"),
        ("acme/absent", None, "not found.* Check the spelling"),
        ("acme/hollow", None, "no train split.* `calibration`"),
        ("wikitxt", None, "Did you mean 'wikitext'"),
        ("../rows.jsonl", None, "a local file goes after `calibration`"),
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
    *(f"{name}/{split}-0.jsonl" for name in ("en", "de") for split in SPLITS),
    "chat/train_sft-0.jsonl",
    "chat/test_sft-0.jsonl",
    "latest/contest.jsonl",
    "latest/dev.jsonl",
    "held/test.jsonl",
]


def train_texts(remote, config, configs):
    """Publish files that each hold their own name, and return those that are taken for the train split."""
    files = {name: json.dumps({"text": name}).encode() for name in FILES}
    remote.publish("datasets/a/b", files, card=configs and {"configs": configs})
    dataset = hub_datasets.Dataset(f"a/b:{config}" if config else "a/b")
    return [text for path in dataset.train_files() for text in read_documents(path)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "configs", "name"),
    [
        ("de", configs("en", "de"), "de/train-0.jsonl"),
        (None, configs("en"), "en/train-0.jsonl"),
        (None, [*configs("en"), configs("de")[0] | {"default": True}], "de/train-0.jsonl"),
        (None, configs("chat", splits=("test_sft", "train_sft")), "chat/train_sft-0.jsonl"),
        (None, [{"config_name": "default", "data_dir": "de"}], "de/train-0.jsonl"),
        (None, [{"config_name": "default", "data_files": "en/**/*.jsonl"}], "en/train-0.jsonl"),
        (
            None,
            [{"config_name": "all", "data_files": [{"split": "train", "path": "held/*"}]}],
            "held/test.jsonl",
        ),
        ("en", None, "en/train-0.jsonl"),
        ("latest", None, "latest/contest.jsonl"),
    ],
)
def test_the_train_split_is_found(remote, config, configs, name):
    assert train_texts(remote, config, configs) == [name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "configs", "words"),
    [
        (None, configs("en", "de"), "several configs. Write a/b:CONFIG, with one of en, de"),
        ("eng", configs("en", "de"), "Did you mean 'en'"),
        ("fr", None, "no config 'fr'"),
        (None, configs("en", splits=["test"]), "no train split, only test"),
        ("held", None, "no train split"),
        (None, [{"config_name": "default", "data_files": "held/*"}], "no train split, only held-out files"),
    ],
)
def test_no_other_split_or_config_stands_in(remote, config, configs, words):
    with pytest.raises(InputError, match=words):
        train_texts(remote, config, configs)


CALL = {"type": "function", "function": {"name": "find", "arguments": {"day": "2024-05-01"}}}
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": "Où?"}, {"role": "assistant", "tool_calls": [CALL]}]},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
]


@pytest.mark.parametrize(
    ("name", "text"),
    [("train.jsonl", "\n".join(map(json.dumps, CONVERSATIONS))), ("train.txt", "One line.\n\nAnother.\n")],
    ids=["conversations", "text"],
)
def test_a_data_set_reads_as_its_file_does(remote, tmp_path, capfd, name, text):
    remote.publish("datasets/a/b", {name: text.encode()})
    (tmp_path / name).write_text(text)
    [path] = hub_datasets.Dataset("a/b").train_files()
    assert list(read_documents(path, 1000)) == list(read_documents(tmp_path / name, 1000))
    assert capfd.readouterr() == ("", "")


def test_a_cell_that_pandas_would_call_missing_is_text(remote):
    remote.publish("datasets/a/b", {"train.csv": b"id,text\n1,None\n,NA\n3,hello there\n"})
    [path] = hub_datasets.Dataset("a/b").train_files()
    assert list(read_documents(path)) == ["None", "NA", "hello there"]


@pytest.mark.parametrize("data", [gzip.compress(shard("the"))[:-20], shard("the")], ids=["cut", "not gzip"])
def test_a_damaged_archive_is_the_fault_of_the_data_set(remote, data):
    remote.publish("datasets/a/b", {"train.jsonl.gz": data})
    with pytest.raises(InputError, match="cannot read a/b"):
        list(hub_datasets.Dataset("a/b").train_files())


def test_only_the_start_of_a_large_shard_is_kept(remote, monkeypatch):
    monkeypatch.setattr(hub_datasets, "_SHARD_CHARACTERS", len(shard("the", rows=3)))
    remote.publish("datasets/a/b", {"train.jsonl": shard("the")})
    [path] = hub_datasets.Dataset("a/b").train_files()
    assert list(read_documents(path)) == [" the" * 30] * 3


def test_only_a_data_set_that_is_not_cached_needs_the_extra(remote, choose, monkeypatch):
    remote.publish("datasets/acme/small", {"rows.jsonl": shard("the")})
    first = choose("acme/small")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert choose("acme/small") == first
    with pytest.raises(UnavailableError, match=r"pip install 'qtool\[datasets\]'"):
        choose("acme/other")


def test_a_data_set_may_be_a_table_whose_column_is_named(remote, choose, tmp_path):
    table = "id,body\n" + f"1,{' the' * 30}\n" * 20
    remote.publish("datasets/acme/table", {"train.csv": table.encode(), "test.csv": b"id,body\n1,held out\n"})
    (tmp_path / "same.jsonl").write_bytes(shard("the"))
    chosen = choose("acme/table#body")
    assert chosen.sequences == choose(files=[tmp_path / "same.jsonl"]).sequences
    assert chosen.record()["source"] == ["acme/table#body"]
