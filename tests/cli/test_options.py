"""Each option is declared once, and each front end names it in its own way."""

import shlex

import pytest
import typer

from qtool import api
from qtool.api import options
from qtool.cli.app import app
from qtool.cli.flags import as_flag
from qtool.errors import option
from qtool.spec import load_spec

ROOT = typer.main.get_command(app)


def commands(command=ROOT, words=("qtool",)):
    yield words, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, word))


def parsed(words):
    """The arguments that a whole command line parses to. Nothing is run."""
    command = ROOT
    words = words[1:]
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context(command.name, words).params


@pytest.mark.parametrize("words", [words for words, _ in commands()], ids=" ".join)
def test_the_help_ends_with_examples_that_parse(qtool, words):
    help_text = qtool(*words[1:], "--help").out
    examples = [shlex.split(line) for line in help_text.partition("Examples:\n")[2].splitlines()]
    assert 2 <= len(examples) <= 3
    for example in examples:
        assert tuple(example[: len(words)]) == words
        quant = parsed(example).get("quant") or []
        for spec in [quant] if isinstance(quant, str) else quant:
            load_spec(spec)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("quantize", options.QuantizeOptions),
        ("export", options.ExportOptions),
        ("generate", options.GenerateOptions),
    ],
)
def test_a_message_spells_each_keyword_as_a_flag_that_exists(name, kind):
    flags = {flag for parameter in ROOT.commands[name].params for flag in parameter.opts}
    for keyword in options.declared(kind).keys() - {"progress"}:
        assert as_flag(keyword, False if keyword == "verify" else ...) in flags


def test_an_error_names_keywords_to_a_program_and_flags_to_a_shell(qtool):
    qtool("quantize", "m", "--quant", "int4", "--no-verify", "--max-kl", 2).refused(
        2, "--no-verify skips the measurement that --max-kl needs."
    )
    with pytest.raises(api.InputError, match="`verify=False` skips the measurement that `max_kl` needs"):
        api.quantize("m", "int4", verify=False, max_kl=2)
    assert option("consumer", "vllm") == "`consumer='vllm'`"


@pytest.mark.parametrize(("threads", "remedy"), [(0, "from 1"), (2.5, "from 1"), (1025, "up to 1024")])
def test_one_declaration_bounds_the_keyword_and_the_flag(qtool, threads, remedy):
    qtool("bench", "m", "--threads", threads).refused(2, "--threads")
    with pytest.raises(api.InputError, match=remedy):
        api.load("m", threads=threads)
