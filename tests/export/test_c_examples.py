"""The examples in C++ and Python, which go from text to text through a .so's C interface."""

import json
import random
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers

from qtool import api
from qtool.kernels.cpu import build
from qtool.tokenizers.tiktoken_ranks import PATTERN
from tests.helpers import c_library, real_model, tiny, tiny_tokenizers
from tests.helpers.paths import NATIVE, ROOT

pytestmark = pytest.mark.slow

CAPACITY = 48
CPP_EXAMPLE = ROOT / "examples/cpp"
PYTHON_EXAMPLE = ROOT / "examples/python/generate.py"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return c_library.export_tiny(tmp_path_factory.mktemp("exported"), capacity=CAPACITY)


@pytest.fixture(scope="module")
def source(written):
    return written.path.with_name("source")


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
