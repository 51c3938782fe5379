"""The C interface of a .so that is really compiled, and the examples that use it."""

import ctypes
import json
import random
import re
import shutil
import subprocess
import sys
import threading
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file
from tokenizers import normalizers, pre_tokenizers
from torch.testing import assert_close

from qtool import api
from qtool.errors import CheckError
from qtool.export.aoti import c_interface, compilation
from qtool.export.verify import c_interface as c_verification
from qtool.export.verify import logits as verify
from qtool.export.verify import plain_torch
from qtool.formats import artifact, elf
from qtool.kernels.cpu import build
from qtool.models.native import NativeModel
from qtool.tokenizers.tiktoken_ranks import PATTERN
from tests.helpers import c_library, manual, real_model, tiny, tiny_tokenizers
from tests.helpers.c_library import CError, Library, integers
from tests.helpers.paths import NATIVE, ROOT

pytestmark = pytest.mark.slow

CAPACITY = 48
IDS = tiny.IDS[:CAPACITY]
CPP_EXAMPLE = ROOT / "examples/cpp"
PYTHON_EXAMPLE = ROOT / "examples/python/generate.py"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A float model, beside its header and its `source`."""
    folder = tmp_path_factory.mktemp("exported")
    source = tiny.write(folder / "source")
    return api.export(source, output=folder / "model.so", header=folder / "qtool.h", max_seq_length=CAPACITY)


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


def greedy_text(folder, prompt, *, chat=False, count=12):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if chat:
        ids = tokenizer.apply_chat_template(
            tiny_tokenizers.user(prompt), add_generation_prompt=True
        ).input_ids
    else:
        ids = tokenizer.encode(prompt)
    generated = tiny.transformers_model(folder).generate(
        torch.tensor([ids]), max_new_tokens=count, do_sample=False
    )
    return tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def python_without_torch(tmp_path_factory):
    """Runs the Python example where only its own two dependencies can be imported."""
    packages = tmp_path_factory.mktemp("packages")
    for name in ("tokenizers", "jinja2", "markupsafe"):
        (packages / name).symlink_to(Path(__import__(name).__file__).parent)

    def run(*arguments):
        command = [sys.executable, "-S", *map(str, arguments)]
        environment = {"PYTHONPATH": str(packages), "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment, cwd=packages, capture_output=True, encoding="utf-8")

    assert "No module named 'torch'" in run("-c", "import torch").stderr
    return run


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_the_python_example_gives_transformers_text(written, source, python_without_torch, flags):
    done = python_without_torch(PYTHON_EXAMPLE, written.path, "The old man", "--max-new-tokens", 12, *flags)
    wanted = greedy_text(source, "The old man", chat=bool(flags))
    # The example holds back a last character that is not complete.
    assert done.stdout.removesuffix("\n") == wanted.rstrip("\ufffd") != "", done.stderr


def test_the_python_example_says_when_a_prompt_is_too_long(written, python_without_torch):
    done = python_without_torch(PYTHON_EXAMPLE, written.path, " the" * 49)
    assert done.returncode == 1 and "do not fit" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def build_cpp(tmp_path_factory):
    """Builds a program with the C++ example's tokenizer."""
    for header in ("nlohmann/json.hpp", "oniguruma.h", "utf8proc.h"):
        if not Path("/usr/include", header).exists():
            pytest.skip("needs nlohmann-json3-dev, libonig-dev and libutf8proc-dev")
    folder = tmp_path_factory.mktemp("cpp")
    flags = ["-std=c++20", "-Wall", "-Werror", f"-I{CPP_EXAMPLE}"]
    build.run_compiler(*flags, "-c", str(CPP_EXAMPLE / "tokenizer.cpp"), folder=folder)

    def link(name, *inputs):
        build.run_compiler(
            *flags, *map(str, inputs), "tokenizer.o", "-lonig", "-lutf8proc", "-o", name, folder=folder
        )
        return folder / name

    return link


def test_the_cpp_example_gives_transformers_text(written, source, build_cpp):
    program = build_cpp("generate", f"-I{written.header.parent}", CPP_EXAMPLE / "generate.cpp", written.path)
    assert "torch" not in subprocess.check_output(["ldd", program], text=True)

    def run(*arguments):
        return subprocess.run([program, *arguments], env={}, capture_output=True)

    printed = run("The old man", "12").stdout.decode(errors="replace")
    assert printed.removesuffix("\n") == greedy_text(source, "The old man") != ""
    refused = run(" the" * 49)
    assert refused.returncode == 1 and b"do not fit" in refused.stderr


@pytest.fixture(scope="module")
def tokenize_in_cpp(build_cpp):
    program = build_cpp("tokenize", NATIVE / "tokenize_texts.cpp")

    def run(tokenizer_json, texts):
        given = "".join(f"{text}\0" for text in (tokenizer_json, *texts))
        return subprocess.run(
            [program], input=given, capture_output=True, encoding="utf-8", errors="surrogateescape"
        )

    return run


def random_texts(count, added_tokens):
    generator = random.Random(0)
    pieces = [*tiny.prose()[:2000].split(), *added_tokens * 5]
    pieces += [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "'s",
        "'LL",
        "12345",
        "٣",
        "²",
        "<",
        "世界",
        "🙂",
        "é",
        "\xa0",
    ] * 20

    def piece():
        if generator.random() < 0.8:
            return generator.choice(pieces)
        character = chr(generator.randrange(1, generator.choice([0x80, 0x3000, 0xD800])))
        return character if unicodedata.category(character) != "Cn" else "e\u0301"

    return ["", *("".join(piece() for _ in range(generator.randrange(1, 12))) for _ in range(count))]


def assert_same_tokens(tokenize_in_cpp, judge, count):
    added = [token.content for token in judge.get_added_tokens_decoder().values()]
    texts = random_texts(count, added[:20])
    done = tokenize_in_cpp(judge.to_str(), texts)
    assert done.returncode == 0, done.stderr
    refused = 0
    for text, line in zip(texts, done.stdout.splitlines(), strict=True):
        if line == "refused":
            refused += 1
            continue
        ids, _, spelled = line.partition("x")
        wanted = judge.encode(text).ids
        assert list(map(int, ids.split())) == wanted, ascii(text)
        assert bytes.fromhex(spelled).decode(errors="replace") == judge.decode(wanted), ascii(text)
    assert refused < (0.3 if judge.normalizer else 0.01) * count


@pytest.mark.parametrize("style", ["gpt2", "smollm", "llama3", "qwen", "matches only"])
def test_the_cpp_examples_tokenizer_gives_the_ids_of_the_tokenizers_library(tokenize_in_cpp, style):
    judge = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    judge.add_tokens(["<|st", "the<|", "  "])
    pattern = tokenizers.Regex(PATTERN)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "smollm")
    first_steps = {
        "smollm": pre_tokenizers.Digits(individual_digits=True),
        "llama3": pre_tokenizers.Split(pattern, "isolated"),
        "qwen": pre_tokenizers.Split(pattern, "isolated"),
        "matches only": pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}+"), "removed", invert=True),
    }
    if style in first_steps:
        judge.pre_tokenizer = pre_tokenizers.Sequence([first_steps[style], to_bytes])
    if style == "qwen":
        judge.normalizer = normalizers.NFC()
    if style == "llama3":
        judge.model.ignore_merges = True
        special = [("<|start|>", tiny.START), ("<|end|>", tiny.END)]
        judge.post_processor = tokenizers.processors.TemplateProcessing(
            "<|start|> $A <|end|>", special_tokens=special
        )
    assert_same_tokens(tokenize_in_cpp, judge, count=500)


def test_the_cpp_examples_tokenizer_refuses_what_it_could_get_wrong(tokenize_in_cpp):
    plain = json.loads(tiny.tokenizer_json())
    for file, words in [
        (tiny_tokenizers.vocabulary("metaspace"), "decoder"),
        (plain | {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        (plain | {"pre_tokenizer": plain["pre_tokenizer"] | {"add_prefix_space": True}}, "add_prefix_space"),
        (plain | {"added_tokens": [plain["added_tokens"][0] | {"rstrip": True}]}, "rstrip"),
        (plain | {"model": plain["model"] | {"dropout": 0.1}}, "dropout"),
    ]:
        done = tokenize_in_cpp(json.dumps(file), ["a"])
        assert done.returncode == 1 and words in done.stderr
    texts = ["e\u0301", "\U000e0fff", "\udcff"]
    done = tokenize_in_cpp(json.dumps(plain | {"normalizer": {"type": "NFC"}}), texts)
    assert done.stdout.split() == ["refused"] * 3


@pytest.mark.thorough
def test_both_examples_refuse_a_tokenizer_that_its_other_files_change(
    tmp_path, python_without_torch, build_cpp
):
    source = tiny.write(tmp_path / "tiny")
    (source / "added_tokens.json").write_text(json.dumps({"<tool>": tiny.TOKENS}))
    path = api.export(source, output=tmp_path / "added.so", header=tmp_path / "qtool.h", verify=False).path
    program = build_cpp("added", f"-I{tmp_path}", CPP_EXAMPLE / "generate.cpp", path)
    in_cpp = subprocess.run([program, "a"], capture_output=True, text=True)
    for done in (in_cpp, python_without_torch(PYTHON_EXAMPLE, path, "a")):
        assert done.returncode == 1 and "other files" in done.stderr


@pytest.mark.thorough
def test_the_examples_on_a_real_model(tmp_path, python_without_torch, build_cpp, tokenize_in_cpp):
    folder = real_model.fetch()
    assert_same_tokens(
        tokenize_in_cpp, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), count=5000
    )
    path = api.export(folder, output=tmp_path / "real.so", header=tmp_path / "qtool.h", dtype="float32").path
    program = build_cpp("real", f"-I{tmp_path}", CPP_EXAMPLE / "generate.cpp", path)
    story = subprocess.check_output([program, "Once upon a time", "12"], text=True)
    assert story == greedy_text(folder, "Once upon a time") + "\n"
    question = "What is the capital of France?"
    answer = python_without_torch(PYTHON_EXAMPLE, path, question, "--chat").stdout
    assert answer == greedy_text(folder, question, chat=True, count=200) + "\n" and "Paris" in answer
