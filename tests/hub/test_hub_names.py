"""What a model's name means, and removing one from the cache."""

import logging
import shutil
from pathlib import Path

import pytest

from qtool import hub
from qtool.errors import InputError
from tests.helpers.hub_files import MODEL, NEWER, REPO, SIZE, WEIGHTS, contents

pytestmark = pytest.mark.usefixtures("server")


def test_aliases_and_hub_ids_ignore_case(server):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    commit = server.publish(name, MODEL)
    source = hub.download(name.lower())
    assert hub.resolve("SmolLM2-135M") == hub.where(name) == source
    assert hub.cached() == [hub.CachedModel(name, ("smollm2-135m",), commit, source.path, SIZE, True)]
    assert all(alias == alias.lower() for alias in hub.ALIASES)
    assert hub.ALIASES["llama3"] == "meta-llama/Meta-Llama-3-8B-Instruct"
    assert hub.ALIASES["qwen3-0.6b-base"] == "Qwen/Qwen3-0.6B-Base"


def test_local_paths_win(server, monkeypatch):
    here = Path.cwd()
    monkeypatch.setenv("HOME", str(here))
    for folder in ("llama3", REPO):
        Path(folder).mkdir(parents=True)
    Path("model.so").touch()
    assert hub.resolve("llama3") == hub.Source(here / "llama3", "llama3", None)
    assert hub.resolve(REPO) == hub.where("~/acme/tiny/") == hub.Source(here / REPO, "tiny", None)
    assert hub.resolve("./model.so") == hub.Source(here / "model.so", "model.so", None)
    assert hub.resolve(".").name == hub.resolve("llama3/..").name == "cwd"
    with pytest.raises(InputError, match="has no revisions"):
        hub.resolve("llama3", "v1")
    with pytest.raises(InputError, match="nothing to download"):
        hub.download("./llama3")
    assert server.requests == []


def test_paths_into_the_cache():
    source = hub.download(REPO)
    assert hub.resolve(str(source.path)) == hub.resolve(str(source.path), source.revision) == source
    assert hub.resolve(str(source.path / "model.safetensors")).path == source.path / "model.safetensors"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        *[
            (path, "does not exist")
            for path in ("./x", "../x", "/no/x", "~/no-x", "~no-one/x", "a/b/c", "x/")
        ],
        *[(path, "does not exist") for path in ("x.so", "out/x.pt2", "out/model.safetensors")],
        ("lama3", "Did you mean 'llama3'"),
        ("SmolLM-135M", "Did you mean 'smollm2-135m'"),
        *[(name, "OWNER/NAME") for name in ("", "a b/c", "a--b/c", "x" * 300, "https://example.invalid/a/b")],
    ],
)
def test_bad_names_never_reach_the_hub(server, model, message):
    for call in (hub.resolve, hub.download, hub.where):
        with pytest.raises(InputError, match=message):
            call(model)
    assert server.requests == []


def test_default_model(server, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "qtool")
    with pytest.raises(InputError, match="No model was named"):
        hub.resolve(None)

    server.publish(REPO, NEWER, ref="v2")
    last, main = hub.download(REPO, "v2"), hub.resolve(REPO)
    assert hub.resolve(None) == last
    assert caplog.messages[-1] == "Using acme/tiny, the last download."

    Path("config.json").touch()
    assert hub.resolve(None) == last
    Path("model.safetensors").touch()
    assert hub.resolve(None) == hub.Source(Path.cwd(), "cwd", None)
    assert caplog.messages[-1] == "Using the checkpoint in the current folder."

    monkeypatch.setenv("QTOOL_MODEL", REPO)
    assert hub.resolve(None) == main
    assert caplog.messages[-1] == "Using acme/tiny, from $QTOOL_MODEL."


@pytest.mark.slow
@pytest.mark.parametrize("state", [b"", b"[]", b'{"model": 3}', b"\xff"])
def test_damaged_record_of_the_last_download(tmp_path, state):
    hub.download(REPO)
    (tmp_path / "qtool/last-download.json").write_bytes(state)
    with pytest.raises(InputError, match="No model was named"):
        hub.resolve(None)


# Removing


def test_absent_model(server):
    for call in (hub.where, hub.remove):
        with pytest.raises(InputError, match="acme/tiny is not in the cache"):
            call(REPO)
    assert server.requests == []
    hub.download(REPO)
    for call in (hub.where, hub.remove):
        with pytest.raises(InputError, match=f"no revision 'v2' of acme/tiny, only {server.commit[:7]}"):
            call(REPO, "v2")
    assert hub.cached()[0].complete


def test_remove_one_revision_then_all(server):
    server.publish(REPO, NEWER, ref="v2")
    hub.download(REPO, "v2")
    last = hub.download(REPO)
    assert hub.remove(REPO, "v2") == 200_000
    assert hub.resolve(None) == last and contents(last) == MODEL
    hub.resolve(REPO, "v2")
    assert hub.remove(REPO) == SIZE + 200_000
    assert hub.cached() == [] and not last.path.parent.parent.exists()
    with pytest.raises(InputError, match="No model was named"):
        hub.resolve(None)


@pytest.mark.parametrize(("gone", "kept"), [(REPO, "fork/tiny"), ("fork/tiny", REPO)])
def test_remove_spares_a_fork_with_the_same_commit(server, gone, kept):
    assert server.publish("fork/tiny", MODEL) == server.commit
    hub.download(gone)
    source = hub.download(kept)
    assert hub.remove(gone, server.commit) == SIZE
    assert [model.name for model in hub.cached()] == [kept]
    assert hub.resolve(None) == source and contents(source) == MODEL


def test_remove_a_damaged_copy():
    (hub.download(REPO).path / "model.safetensors").resolve().unlink()
    assert hub.remove(REPO) == SIZE - len(WEIGHTS)
    assert hub.cached() == []


def test_remove_refuses_local_paths():
    source = hub.download(REPO)
    shutil.copytree(source.path, "mine")
    for path in ("mine", "./mine", ".", str(source.path)):
        with pytest.raises(InputError, match="deletes only from the Hub cache"):
            hub.remove(path)
    assert contents(source) == contents(hub.resolve("mine")) == MODEL


@pytest.mark.parametrize(
    ("name", "repo"),
    [
        ("granite3.1", "ibm-granite/granite-3.1-2b-instruct"),
        ("deepseek-r1:8b", "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"),
        ("llama3.2-11B", "meta-llama/Llama-3.2-11B-Vision-Instruct"),
        ("open-llama", "openlm-research/open_llama_7b"),
        ("meta-llama/Meta-Llama-3.2-1B", "meta-llama/Llama-3.2-1B"),
    ],
)
def test_torchchats_names_keep_their_meanings(server, name, repo):
    server.publish(repo, MODEL)
    assert hub.download(name).name == repo


def test_torchchats_stories_are_refused_by_their_cause(server):
    with pytest.raises(InputError, match=r"stories15M\.pt"):
        hub.resolve("stories15M")
