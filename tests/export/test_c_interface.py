"""The C interface of a .so that is really compiled."""

import ctypes
import re
import shutil
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.errors import CheckError
from qtool.export.aoti import c_interface, compilation
from qtool.export.verify import c_interface as c_verification
from qtool.export.verify import logits as verify
from qtool.export.verify import plain_torch
from qtool.formats import artifact, elf
from qtool.kernels.cpu import build
from qtool.models.native import NativeModel
from tests.helpers import c_library, manual, tiny
from tests.helpers.c_library import CError, Library, integers
from tests.helpers.paths import NATIVE

pytestmark = pytest.mark.slow

CAPACITY = 48
IDS = tiny.IDS[:CAPACITY]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return c_library.export_tiny(tmp_path_factory.mktemp("exported"), capacity=CAPACITY)


@pytest.fixture(scope="module")
def source(written):
    return written.path.with_name("source")


@pytest.fixture(scope="module")
def expected(source):
    return tiny.transformers_logits(source, IDS)


@pytest.fixture
def library(written):
    return Library(written.path)


def assert_same_logits(found, expected):
    assert_close(found, expected, atol=2e-3, rtol=0)


def test_it_equals_transformers_through_steps_of_any_kind(library, expected):
    with library.model() as model:
        assert_same_logits(model.step(IDS[:9]), expected[8:9])
        assert_same_logits(model.step(IDS[9:10]), expected[9:10])
        model.step(IDS[10:14], rows=0)
        assert_same_logits(model.step(IDS[14:30], rows=3), expected[27:30])
        model.truncate(20)
        model.step(tiny.IDS[50:])
        model.truncate(20)
        assert_same_logits(model.step(IDS[20:], rows=28), expected[20:])
        assert model.length == CAPACITY
        model.truncate(0)
        assert_same_logits(model.step(IDS[:2]), expected[1:2])


def test_one_file_serves_torch_and_c_in_one_process(written, library):
    in_torch = torch._C._aoti.AOTIModelContainerRunnerCpu(str(written.path), 1)
    with library.model(threads=2) as model:
        assert library.c.qtool_threads(model.handle) == 2
        for position, token in enumerate(IDS[:5]):
            [logits] = in_torch.run([torch.tensor([[token]]), torch.tensor([position])])
            assert torch.equal(model.step([token]), logits)
    assert written.verification["distance_c_interface"] == 0
    assert not written.warnings


def test_it_describes_its_model_and_gives_its_files(written, library, source):
    c = library.c
    assert (c.qtool_interface_version(), c.qtool_vocab_size(), c.qtool_capacity()) == (1, 512, CAPACITY)
    assert [c.qtool_stop_token(index) for index in range(-1, 3)] == [-1, tiny.END, tiny.SECOND_END, -1]
    assert not c.qtool_has_mtp()
    with written.path.open("rb") as stream:
        _, zipped = elf.section(stream, artifact.SECTION)
    archive = zipfile.ZipFile(BytesIO(zipped))
    names = archive.namelist()
    listed = [c.qtool_file_name(index) for index in range(-1, len(names) + 1)]
    assert listed == [None, *map(str.encode, names), None]
    for name in names:
        assert library.read_file(name) == archive.read(name)
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert library.read_file(name) == (source / name).read_bytes()
    assert library.read_file("qtool.h") == written.header.read_bytes()


def test_a_bad_call_gets_a_status_and_a_message_and_changes_nothing(library, expected, capfd):
    c = library.c
    logits = (ctypes.c_float * 1024)()
    two = integers([5, 6])
    size = ctypes.byref(ctypes.c_size_t())
    created = ctypes.c_void_p(1)

    def create(**options):
        return c.qtool_create(ctypes.byref(c_library.Options(**options)), ctypes.byref(created))

    with library.model() as model:
        model.step(IDS[:10])
        handle = model.handle
        bad_arguments = [
            (lambda: c.qtool_step(None, two, 2, 1, logits, 512), "model is NULL"),
            (lambda: c.qtool_step(handle, None, 2, 1, logits, 512), "tokens is NULL"),
            (lambda: c.qtool_step(handle, two, 2, 1, None, 512), "logits is NULL"),
            (lambda: c.qtool_step(handle, two, 0, 0, logits, 512), "at least one token"),
            (lambda: c.qtool_step(handle, two, -1, 1, logits, 512), "at least one token"),
            (lambda: c.qtool_step(handle, two, 2, 3, logits, 1024), "rows is 3"),
            (lambda: c.qtool_step(handle, two, 2, -1, logits, 1024), "rows is -1"),
            (lambda: c.qtool_step(handle, integers([5, 6, 512]), 3, 2, logits, 1024), "token 512"),
            (lambda: c.qtool_step(handle, integers([-1]), 1, 1, logits, 512), "token -1"),
            (lambda: c.qtool_truncate(None, 0), "model is NULL"),
            (lambda: c.qtool_truncate(handle, 11), "cannot keep 11"),
            (lambda: c.qtool_truncate(handle, -1), "cannot keep -1"),
            (lambda: c.qtool_draft(handle, 5, two, 2), "use_mtp"),
            (lambda: c.qtool_draft(handle, 5, None, 2), "draft is NULL"),
            (lambda: c.qtool_file_size(None, size), "name is NULL"),
            (lambda: c.qtool_file_size(b"qtool.h", None), "size is NULL"),
            (lambda: c.qtool_read_file(b"qtool.h", None, 10**6), "buffer is NULL"),
            (lambda: c.qtool_create(None, None), "model is NULL"),
            (lambda: create(threads=-1), "threads is -1"),
            (lambda: create(threads=10**6), "threads is 1000000"),
            (lambda: create(gpu=1), "for a CPU"),
            (lambda: create(use_mtp=1), "no MTP head"),
            (lambda: create(reserved=(0, 1)), "lacks"),
        ]
        for status, call, words in [
            *((c_library.BAD_ARGUMENT, *case) for case in bad_arguments),
            (c_library.CONTEXT_FULL, lambda: c.qtool_step(handle, integers(IDS), 39, 0, None, 0), "39 more"),
            (c_library.CONTEXT_FULL, lambda: c.qtool_step(handle, two, 2**31 - 1, 0, None, 0), "at most 48"),
            (c_library.BUFFER_TOO_SMALL, lambda: c.qtool_step(handle, two, 2, 2, logits, 1023), "1024"),
            (c_library.BUFFER_TOO_SMALL, lambda: c.qtool_read_file(b"qtool.h", logits, 9), "room for 9"),
            (c_library.NO_SUCH_FILE, lambda: c.qtool_file_size(b"absent", size), "no absent"),
            (c_library.NO_SUCH_FILE, lambda: c.qtool_file_size(b"a" * 5000, size), "no aaa"),
        ]:
            assert call() == status and words in c.qtool_last_error().decode(), words
        assert created.value is None and not any(logits)
        assert (c.qtool_length(None), c.qtool_threads(None)) == (-1, -1)
        c.qtool_destroy(None)
        assert_same_logits(model.step(IDS[10:11]), expected[10:11])
    assert capfd.readouterr().err == ""
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(c.qtool_last_error).result() == b""


def test_a_failure_inside_a_step_is_reported_and_ends_that_model_alone(library, expected, monkeypatch):
    with library.model() as model, library.model() as other:
        with monkeypatch.context() as patch, pytest.raises(CError, match=r"QTOOL_CPU_PATH|stderr") as failure:
            patch.setenv("QTOOL_CPU_PATH", "avx9")
            model.step(IDS[:3])
        assert failure.value.status == c_library.FAILED
        with pytest.raises(CError, match="earlier step"):
            model.step(IDS[:3])
        assert_same_logits(other.step(IDS[:3]), expected[2:3])


def test_models_on_several_threads_are_independent(library):
    prompts = [tiny.IDS[start : start + 20] for start in (0, 20, 40)]
    together = threading.Barrier(len(prompts))

    def run(prompt, wait=lambda: None):
        wait()
        with library.model(threads=2) as model:
            wait()
            return torch.cat([model.step([token]) for token in prompt])

    with ThreadPoolExecutor(len(prompts)) as pool:
        found = list(pool.map(lambda prompt: run(prompt, lambda: together.wait(60)), prompts))
    for prompt, logits in zip(prompts, found, strict=True):
        assert torch.equal(logits, run(prompt))


def copy_with(written, path, old, new):
    data = written.path.read_bytes()
    assert data.count(old) == 1 and len(old) == len(new)
    path.write_bytes(data.replace(old, new))
    return path


def last_norm(source):
    return load_file(source / "model.safetensors")["model.norm.weight"].numpy()


def test_a_c_program_needs_no_libtorch_and_gets_its_memory_back(written, source, expected, tmp_path):
    """The program is linked to one model, and opens another whose logits are twice as large."""
    norm = last_norm(source)
    artifact.seal(copy_with(written, tmp_path / "doubled.so", norm.tobytes(), (2 * norm).tobytes()))
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{written.header.parent}"]
    inputs = ["-x", "c", str(NATIVE / "c_client.c"), "-x", "none", str(written.path), "-ldl"]
    build.run_compiler(*flags, *inputs, "-o", "client", folder=tmp_path)
    needed = subprocess.check_output(["ldd", tmp_path / "client"], text=True)
    assert "model.so" in needed and "torch" not in needed and "not found" not in needed
    printed = subprocess.check_output(["./client", "./doubled.so", *map(str, IDS)], cwd=tmp_path, env={})
    assert_same_logits(torch.tensor(np.frombuffer(printed, np.float32)).view(CAPACITY, -1) / 2, expected)


def test_the_manuals_program(written, source, tmp_path):
    page = manual.PAGES["c-interface.md"]
    [program] = manual.blocks(page, "c")
    (tmp_path / "main.c").write_text(program)
    for file in (written.path, written.header):
        (tmp_path / file.name).symlink_to(file)
    printed = subprocess.check_output(manual.blocks(page, "sh")[0], shell=True, cwd=tmp_path)
    assert subprocess.check_output([tmp_path / "main"], cwd="/") == printed
    wanted = tiny.transformers_logits(source, [504, 357, 282])[-1, 0]
    assert float(printed.split()[-1]) == pytest.approx(float(wanted), abs=2e-3)
    declared = set(re.findall(r"\b(qtool_\w+)\(|(QTOOL_\w+) = [1-9]", written.header.read_text()))
    assert all(f"`{function or status}`" in page for function, status in declared)


def test_a_file_that_has_changed_does_not_run(written, source, tmp_path):
    def refusal(path, change=lambda: None):
        library = Library(path)
        change()
        with pytest.raises(CError) as failure, library.model():
            pass
        assert path.name in str(failure.value)
        return failure.value.status

    norm = last_norm(source)
    damaged = copy_with(written, tmp_path / "damaged.so", norm.tobytes(), norm[::-1].tobytes())
    assert refusal(damaged) == c_library.DAMAGED
    with Library(damaged).model(skip_checksum=1) as model:
        assert model.step([5]).isfinite().all()
    subprocess.run(["strip", written.path, "-o", tmp_path / "stripped.so"], check=True)
    assert refusal(tmp_path / "stripped.so") == c_library.DAMAGED
    deleted = Path(shutil.copy(written.path, tmp_path / "deleted.so"))
    assert refusal(deleted, deleted.unlink) == c_library.FAILED
    replaced = Path(shutil.copy(written.path, tmp_path / "replaced.so"))
    newer = Path(shutil.copy(damaged, tmp_path / "newer.so"))
    artifact.seal(newer)
    assert refusal(replaced, lambda: newer.replace(replaced)) == c_library.DAMAGED

    with written.path.open("rb") as stream:
        _, zipped = elf.section(stream, artifact.SECTION)
    start = artifact.data_offset(zipfile.ZipFile(BytesIO(zipped)).getinfo("tokenizer.json"), BytesIO(zipped))
    part = zipped[start + 500 : start + 532]
    with pytest.raises(CError, match=r"tokenizer\.json is damaged"):
        Library(copy_with(written, tmp_path / "bad_zip.so", part, part[::-1])).read_file("tokenizer.json")


def test_verification_sees_a_fault_of_the_c_interface_alone(written, source, tmp_path, monkeypatch):
    model = NativeModel(source)
    calls = plain_torch.probe_calls(model, CAPACITY)
    plain = plain_torch.run_plain(model, calls)
    monkeypatch.setattr(verify, "_run_in_fresh_process", lambda *arguments, **options: plain.logits)

    def check(path):
        return verify.check(path, "so", verify.Expected(calls, plain.logits, plain, limit=1e-3), tmp_path)

    assert check(written.path)["distance_c_interface"] < 1e-3
    norm = last_norm(source)
    other = copy_with(written, tmp_path / "other.so", norm.tobytes(), norm[::-1].tobytes())
    with pytest.raises(CheckError, match=r"C interface did not run.*damaged"):
        check(other)
    artifact.seal(other)
    with pytest.raises(CheckError, match="C interface's logits"):
        check(other)
    with pytest.raises(c_verification.DidNotRunError, match="for a CPU"):
        c_verification.run(written.path, calls, work=tmp_path, device=torch.device("cuda", 1))


def test_the_header_is_an_output_like_any_other(qtool, written, source, monkeypatch):
    compiled = []

    def compile_decoder(module, format, payload, work):
        compiled.append(work)
        return Path(shutil.copy(written.path, work))

    def export(*options):
        return qtool("export", source, "--max-seq-length", CAPACITY, "--no-verify", *options)

    monkeypatch.setattr(compilation, "compile_decoder", compile_decoder)
    Path("mine.h").write_text("kept")
    export("-o", "a.so", "--header", "mine.h").refused(2, "mine.h", "--force")
    export("-o", "a.so", "--header", "a.so").refused(2, "--header")
    export("-o", "a.pt2", "--header", "qtool.h").refused(2, "--header", "pt2")
    export("-o", "a.so", "--header", source / "config.json", "--force").refused(2, "config.json")
    export("-o", "a.so", "--header", "qtool.h", "--size", "1kB").refused(2)
    assert export("-o", "a.so", "--header", "qtool.h", "--dry-run").code == 0
    assert not compiled and [*Path().iterdir()] == [Path("mine.h")] and Path("mine.h").read_text() == "kept"

    for name in ("a.so", "b.so"):  # The second finds the header that the first wrote.
        assert export("-o", name, "--header", "include/qtool.h", "--json").json["header"].endswith("/qtool.h")
    assert export("-o", "a.so", "--header", "mine.h", "--force").code == 0
    assert (
        Path("mine.h").read_bytes() == Path("include/qtool.h").read_bytes() == c_interface.HEADER.read_bytes()
    )
