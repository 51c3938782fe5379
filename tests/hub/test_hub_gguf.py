"""One GGUF of a repository, named as llama.cpp names it."""

import pytest
from huggingface_hub import constants

from qtool import hub
from qtool.errors import InputError
from tests.helpers.gguf_files import export_as_foreign

REPO = "acme/tiny-GGUF"
PARTS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
NAMES = [*PARTS, "tiny-Q4_K_M.gguf", "tiny.F16.gguf", "mmproj-tiny-F16.gguf", "tiny-BF16.gguf", "README.md"]
NAMES += ["tiny-Q2_K.gguf", "tiny-UD-Q2_K.gguf", "tiny-Q6_K-00001-of-00002.gguf"]


@pytest.fixture
def commit(stand_in):
    return stand_in.publish(REPO, {name: name.encode() for name in NAMES})


@pytest.mark.parametrize(
    "tag, files",
    [
        ("q4_k_m", ["tiny-Q4_K_M.gguf"]),
        ("F16", ["tiny.F16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
        ("tiny-Q2_K.gguf", ["tiny-Q2_K.gguf"]),
    ],
)
def test_only_the_named_file_is_fetched_and_it_is_found_offline(stand_in, commit, monkeypatch, tag, files):
    source = hub.resolve(f"{REPO}:{tag}")
    assert set(stand_in.sent) == set(files)
    assert source.path.read_bytes() == files[0].encode() and source.revision == commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.resolve(f"{REPO}:{tag}") == hub.where(f"hf.co/{REPO}:{tag}") == source
    assert [each.complete for each in hub.cached()] == [True]


@pytest.mark.parametrize(
    "tag, message",
    [("Q2_K", "could be .*UD-Q2_K"), ("Q5_0", "no GGUF called Q5_0. It has"), ("Q6_K", "lacks some parts")],
)
def test_a_tag_that_means_no_one_whole_file_is_refused(stand_in, commit, tag, message):
    with pytest.raises(InputError, match=message):
        hub.resolve(f"{REPO}:{tag}")
    assert not stand_in.sent


def test_a_cached_file_is_not_taken_for_another_whose_name_ends_alike(stand_in, commit):
    assert hub.resolve(f"{REPO}:UD-Q2_K").path.name == "tiny-UD-Q2_K.gguf"
    with pytest.raises(InputError, match="could be"):
        hub.resolve(f"{REPO}:Q2_K")
    assert hub.resolve(f"{REPO}:tiny-Q2_K.gguf").path.read_bytes() == b"tiny-Q2_K.gguf"


def test_it_is_downloaded_run_by_default_and_removed(stand_in, qtool, model):
    stand_in.publish(REPO, {"tiny-F32.gguf": export_as_foreign(model, "m.gguf").read_bytes()})
    qtool("export", f"{REPO}:F32", "--format", "hf", "--dry-run").refused(2, "qtool download")
    assert qtool("download", f"{REPO}:F32").code == 0
    assert qtool("inspect", "--json").json["format"] == "gguf"
    qtool("remove", f"{REPO}:F32").refused(2, REPO)
    assert hub.remove(REPO) and not hub.cached()
    qtool("inspect").refused(2, "No model was named")
