"""Which of a model's files are downloaded, and what happens offline, without access, or on a full disk."""

import errno
import json
import os
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hf
import pytest
from huggingface_hub import constants

from qtool import hub
from qtool.errors import InputError, UnavailableError
from tests.helpers.hub_files import MODEL, NEWER, REPO, SIZE, SMALL, WEIGHTS, break_off, contents
from tests.helpers.hub_server import MEMBER, STRANGER, HubServer

INDEX = "model.safetensors.index.json"


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


pytestmark = pytest.mark.usefixtures("server")


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


# Downloading


def test_download_fills_the_standard_cache(server, tmp_path):
    source = hub.download(REPO)
    folder = tmp_path / "hf/hub/models--acme--tiny/snapshots" / server.commit
    assert source == hub.Source(folder, REPO, server.commit)
    assert contents(source) == MODEL
    scan = hf.scan_cache_dir(constants.HF_HUB_CACHE)
    assert (scan.size_on_disk, scan.warnings) == (SIZE, [])
    assert hf.snapshot_download(REPO) == str(folder)
    assert server.sent["model.safetensors"] == len(WEIGHTS)


@pytest.mark.parametrize("sharded", [False, True])
def test_one_copy_of_the_weights(server, sharded):
    shards = {"a.safetensors": b"first", "b.safetensors": b"second"}
    wanted = SMALL | shards | {INDEX: index(*shards, "a.safetensors")} if sharded else MODEL
    others = ["consolidated.safetensors", "original/consolidated.00.pth", "original/tokenizer.model"]
    others += ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "q4.gguf", "LICENSES/big.bin"]
    server.publish(REPO, wanted | {name: name.encode() for name in others})
    assert contents(hub.download(REPO)) == wanted
    assert set(server.sent) == set(wanted)


def test_the_files_that_an_output_passes_on_are_fetched_and_the_others_are_named(server, caplog):
    extras = [
        "preprocessor_config.json",
        "modeling_acme.py",
        "mtp.safetensors",
        "audio_tokenizer/config.json",
    ]
    wanted = MODEL | {name: name.encode() for name in extras}
    server.publish(REPO, wanted | dict.fromkeys([".env", "onnx/a.onnx", "onnx/b.onnx", "optimizer.pt"], b"x"))
    with caplog.at_level("INFO"):
        assert contents(hub.download(REPO)) == wanted
    assert "are not downloaded: .env, onnx/, optimizer.pt." in caplog.text


def test_named_templates_and_qtools_own_files_are_fetched(server):
    wanted = MODEL | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}", "qtool.scales": b"scales"}
    server.publish(REPO, wanted | {"additional_chat_templates/deeper/other.jinja": b"x"})
    assert contents(hub.download(REPO)) == wanted == contents(hub.where(REPO))


def test_a_folder_that_only_qtool_loads_is_fetched(server):
    wanted = SMALL | {"qtool.safetensors.index.json": index("a.safetensors"), "a.safetensors": WEIGHTS}
    server.publish(REPO, wanted)
    assert contents(hub.download(REPO)) == wanted


def test_an_adapter_is_fetched_with_its_tokenizer(server):
    wanted = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS, "tokenizer.json": b"{}"}
    server.publish(REPO, wanted | {"training_args.bin": b"x", "checkpoint-1/adapter_config.json": b"{}"})
    assert contents(hub.download(REPO)) == wanted == contents(hub.where(REPO))


def test_pickles_are_fetched_where_there_is_nothing_else(server):
    wanted = SMALL | {"pytorch_model.bin.index.json": index("a.bin"), "a.bin": WEIGHTS}
    server.publish(REPO, wanted | {"training_args.bin": b"x"})
    assert contents(hub.download(REPO)) == wanted == contents(hub.resolve(REPO))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (MODEL | {INDEX: index("a.safetensors"), "a.safetensors": WEIGHTS}, "both model.safetensors and"),
        ({"q4.gguf": WEIGHTS}, r"only GGUF weights \(q4.gguf\).*original model"),
        (SMALL | {"consolidated.00.pth": WEIGHTS}, "only weights such as consolidated.00.pth"),
        (SMALL | {"consolidated.safetensors": WEIGHTS}, "only others such as consolidated.safetensors"),
        (SMALL, "holds no weights"),
        ({"model.safetensors": WEIGHTS}, "has no config.json"),
        (SMALL | {INDEX: index("a.safetensors", "b.safetensors"), "a.safetensors": WEIGHTS}, "lacks b.safe"),
        (SMALL | {INDEX: index("../a.safetensors")}, "not a safetensors file beside it"),
        (SMALL | {INDEX: index("a.bin"), "a.bin": WEIGHTS}, "not a safetensors file beside it"),
        (SMALL | {INDEX: b"{}"}, "has no weight_map"),
        (SMALL | {INDEX: b"{"}, "not valid JSON"),
    ],
)
def test_unusable_repository_is_refused_before_any_weights(server, files, message):
    server.publish(REPO, files)
    with pytest.raises(InputError, match=message):
        hub.download(REPO)
    assert set(server.sent) <= {INDEX}
    assert hub.cached() == []


def test_progress_counts_bytes():
    calls = []
    hub.download(REPO, progress=lambda *call: calls.append(call))
    done = [done for _, done, _ in calls]
    assert {(task, total) for task, _, total in calls} == {("Downloading acme/tiny", SIZE)}
    assert done == sorted(done) and done[-1] == SIZE
    assert any(10_000 < count < SIZE for count in done)


@pytest.mark.slow
def test_prints_nothing_and_imports_only_what_it_needs():
    result = run_python(
        "import sys; from qtool import hub\n"
        "hub.resolve('.'); assert 'huggingface_hub' not in sys.modules\n"
        f"hub.download({REPO!r}); hub.remove({REPO!r}); assert 'torch' not in sys.modules"
    )
    assert (result.stdout, result.stderr) == ("", "")


def test_revisions(server):
    newer = server.publish(REPO, NEWER, ref="refs/pr/1")
    assert contents(hub.download(REPO, "refs/pr/1")) == NEWER
    assert contents(hub.download(REPO)) == MODEL
    assert server.sent["config.json"] == len(MODEL["config.json"])  # the revisions share it
    assert [hub.where(REPO, name).revision for name in ("refs/pr/1", newer, newer[:7])] == [newer] * 3
    with pytest.raises(InputError, match="no revision 'v9'"):
        hub.download(REPO, "v9")
    with pytest.raises(InputError, match="is not a revision"):
        hub.download(REPO, "../main")


def test_download_updates_but_resolve_does_not(server):
    hub.download(REPO)
    newer = server.publish(REPO, NEWER)
    server.requests.clear()
    assert hub.resolve(REPO).revision == server.commit
    assert server.requests == []
    assert hub.download(REPO).revision == hub.resolve(REPO).revision == newer


def test_two_downloads_at_once_fetch_the_weights_once(server):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(hub.download, [REPO, REPO])
    assert contents(first) == contents(second) == MODEL
    assert server.sent["model.safetensors"] == len(WEIGHTS)


def test_file_system_without_links(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert contents(hub.download(REPO)) == MODEL
    assert hub.remove(REPO) == SIZE


# Offline


@pytest.mark.slow
@pytest.mark.parametrize("how", ["setting", "stopped", 503, 429, 200])
def test_offline(server, monkeypatch, caplog, how):
    source = hub.download(REPO)
    server.requests.clear()
    if how == "setting":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "stopped":
        server.stop()
    else:
        server.status = how
    assert hub.download(REPO) == source
    assert "using the cached copy of acme/tiny" in caplog.text
    message = {"setting": "Unset HF_HUB_OFFLINE", "stopped": "Cannot reach", 200: "not answer as a Hub"}
    with pytest.raises(UnavailableError, match=message.get(how, f"HTTP {how}")):
        hub.download("acme/other")
    assert bool(server.requests) == isinstance(how, int)


def test_copies_fetched_by_other_programs(server):
    for name in ("config.json", "model.safetensors"):
        hf.hf_hub_download(REPO, name)
    assert not hub.cached()[0].complete  # no tokenizer
    hf.snapshot_download(REPO, ignore_patterns="*.jinja")
    assert not hub.cached()[0].complete
    hf.snapshot_download(REPO)
    server.requests.clear()
    assert contents(hub.resolve(REPO)) == MODEL
    assert server.requests == []


# Access


@pytest.mark.slow
@pytest.mark.parametrize(
    ("access", "token", "message"),
    [
        ("gated", None, "is gated. Accept its terms at http://127.*/acme/closed, then give a token"),
        ("gated", STRANGER, "account has no access yet"),
        ("private", None, "not found on .*, or is private"),
        ("private", STRANGER, "not found on .*, or is private"),
        ("public", "hf_expiredSecret", "rejected the token"),
        ("public", "hf_two\nlinesSecret", "holds spaces or non-ASCII"),
        ("public", "“hf_quotedSecret”", "holds spaces or non-ASCII"),
    ],
)
def test_no_access(server, access, token, message):
    server.publish("acme/closed", MODEL, access=access)
    with pytest.raises(InputError, match=message) as caught:
        hub.download("acme/closed", token=token)
    assert "Secret" not in "".join(traceback.format_exception(caught.value))
    assert hub.cached() == []
    assert contents(hub.download("acme/closed", token=MEMBER + "\n")) == MODEL


def test_token_from_the_environment_goes_only_to_the_hub(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    with HubServer() as server.cdn:
        server.publish("acme/closed", MODEL, access="gated")
        assert contents(hub.download("acme/closed")) == MODEL
    assert [headers["Authorization"] for _, _, headers in server.cdn.requests] == [None]


# Disk


def test_free_space_is_checked_first_and_counts_what_has_arrived(server, monkeypatch):
    break_off(server)
    server.sent.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=199_999))
    with pytest.raises(UnavailableError, match="set HF_HOME to a folder on a larger disk"):
        hub.download(REPO)
    assert server.sent == {}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200_000))
    assert contents(hub.download(REPO)) == MODEL


def test_disk_fills_up(monkeypatch):
    real_open = Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if path.parent.name == "blobs" and mode != "rb":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(UnavailableError, match=r"is full\. Make room"):
        hub.download(REPO)


def test_unusable_cache_folders(tmp_path, caplog):
    (tmp_path / "hf").write_text("a file")
    with pytest.raises(UnavailableError, match="Cannot write to the Hub cache"):
        hub.download(REPO)
    (tmp_path / "hf").unlink()
    (tmp_path / "qtool").write_text("a file")
    assert contents(hub.download(REPO)) == MODEL
    assert "Cannot record the download" in caplog.text
