"""A download that is interrupted or damaged is resumed or mended, and never passes for whole."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub as hf
import pytest
from huggingface_hub import constants

from qtool import hub
from qtool.errors import InputError, UnavailableError
from tests.helpers.hub_files import MODEL, NEWER, NO_MORE, REPO, SIZE, WEIGHTS, break_off, contents
from tests.helpers.hub_server import digest

pytestmark = pytest.mark.usefixtures("server")


def test_dropped_connections_are_resumed_at_once(server):
    server.cuts = [50_000] * 5
    assert contents(hub.download(REPO)) == MODEL
    assert server.sent["model.safetensors"] == len(WEIGHTS)


@pytest.mark.parametrize(("honour_ranges", "sent"), [(True, 300_000), (False, 400_000)])
def test_a_later_run_resumes_within_a_file(server, honour_ranges, sent):
    break_off(server)
    server.honour_ranges = honour_ranges
    assert contents(hub.resolve(REPO)) == MODEL
    assert server.sent["model.safetensors"] == sent


def test_ctrl_c_keeps_what_has_arrived(server):
    def interrupt(task, done, total):
        if done > 10_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hub.download(REPO, progress=interrupt)
    missing = SIZE - hub.cached()[0].size_bytes
    server.sent.clear()
    assert contents(hub.download(REPO)) == MODEL
    assert server.sent == {"model.safetensors": missing} and missing < len(WEIGHTS)


def test_kept_bytes_that_are_wrong_are_fetched_again(server, tmp_path):
    break_off(server)
    [partial] = tmp_path.glob("hf/hub/*/blobs/*.incomplete")
    partial.write_bytes(bytes(100_000))
    assert contents(hub.download(REPO)) == MODEL
    assert not partial.exists()


def test_a_file_whose_check_is_interrupted_is_checked_again(server, monkeypatch):
    server.corrupt = True
    file_digest = hashlib.file_digest

    def interrupted_on_weights(stream, hasher):
        if stream.name.endswith(".safetensors"):
            raise KeyboardInterrupt
        return file_digest(stream, hasher)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hashlib, "file_digest", interrupted_on_weights)
        hub.download(REPO)
    assert not hub.cached()[0].complete
    with pytest.raises(UnavailableError, match="arrived damaged"):
        hub.resolve(REPO)


def test_a_file_is_not_whole_until_its_check_has_passed_even_if_the_process_is_killed(
    server, monkeypatch, tmp_path
):
    server.corrupt = True
    file_digest = hashlib.file_digest
    left_by_a_kill = tmp_path / "killed"

    def copy_the_cache(stream, hasher):
        if stream.name.endswith(".safetensors"):
            assert not hub.cached()[0].complete
            shutil.copytree(constants.HF_HUB_CACHE, left_by_a_kill, symlinks=True)
        return file_digest(stream, hasher)

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="arrived damaged"):
        patch.setattr(hashlib, "file_digest", copy_the_cache)
        hub.download(REPO)
    server.corrupt = False
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(left_by_a_kill))
    with pytest.raises(UnavailableError, match="arrived damaged"):
        hub.resolve(REPO)
    assert (hub.resolve(REPO).path / "model.safetensors").read_bytes() == MODEL["model.safetensors"]


def test_partial_copy_is_never_taken_for_whole(server):
    break_off(server)
    assert [(model.complete, model.size_bytes) for model in hub.cached()] == [(False, SIZE - 200_000)]
    server.stop()
    with pytest.raises(InputError, match=r"is incomplete\. Run 'qtool download acme/tiny'"):
        hub.where(REPO)
    for call in (hub.download, hub.resolve):
        with pytest.raises(UnavailableError, match=r"Cannot reach 127\.0\.0\.1"):
            call(REPO)
    assert hub.remove(REPO) == SIZE - 200_000


def test_broken_update_leaves_the_older_copy_in_use(server):
    hub.download(REPO)
    server.publish(REPO, NEWER)
    server.cuts = [1000, *NO_MORE]
    assert contents(hub.download(REPO)) == contents(hub.where(REPO)) == MODEL


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_damaged_cache_is_mended(name, damage):
    damage((hub.download(REPO).path / name).resolve())
    assert not hub.cached()[0].complete
    assert contents(hub.resolve(REPO)) == MODEL


def test_a_file_that_another_program_cached_is_not_fetched_again(server):
    hf.hf_hub_download(REPO, "model.safetensors")
    assert contents(hub.download(REPO)) == MODEL
    assert server.sent["model.safetensors"] == len(WEIGHTS)


def test_the_record_of_a_whole_copy_is_read_as_the_release_wrote_it(server):
    snapshot = hub.download(REPO).path
    record = snapshot.parents[1] / ".qtool" / f"{server.commit}.json"
    files = [{"name": name, "size": len(data), "digest": digest(name, data)} for name, data in MODEL.items()]
    record.write_text(json.dumps(files))
    assert hub.cached()[0].complete
    (snapshot / "model.safetensors").write_bytes(b"cut")  # Only the record can show this.
    assert not hub.cached()[0].complete


def test_wrong_checksum(server):
    server.corrupt = True
    with pytest.raises(UnavailableError, match=r"model\.safetensors of acme/tiny arrived damaged"):
        hub.download(REPO)
    server.corrupt = False
    assert contents(hub.download(REPO)) == MODEL
