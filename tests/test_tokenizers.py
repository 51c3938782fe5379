"""Tiny tokenizers built here, judged against transformers."""

import datetime
import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from qtool.errors import InputError
from qtool.tokenizers import load, read_files

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
UNK, BOS, EOS, START, END = range(5)
CORPUS = ["the quick brown fox jumps over the lazy dog", "hello world, hello user and assistant 123"] * 4
TEXTS = [
    "",
    " ",
    "hello world",
    " hello  world \n\n\tfox ",
    "🦙 世界, café 👩‍👩‍👧",
    "dog</s> fox<|im_end|>the",
]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [
    {"role": "system", "content": "the lazy dog"},
    {"role": "user", "content": " hello <b> 'é' 世界 {{ 7 * 7 }} {% raw %}\n"},
    {"role": "assistant", "content": "quick fox"},
    {"role": "user", "content": "123"},
]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def dump(value):
    return json.dumps(value).encode()


def vocabulary(style="bytes", post="<s> $A"):
    """Byte-level BPE as in Llama 3, or BPE with byte fallback as in Llama 2 or Mistral."""
    model = tokenizers.Tokenizer(models.BPE())
    if style == "bytes":
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        model.decoder = decoders.Sequence(steps)
        alphabet = []
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator(CORPUS, trainer)
    if style == "prepend":
        model.pre_tokenizer = None
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if post:
        model.post_processor = processors.TemplateProcessing(post, special_tokens=[("<s>", 1), ("</s>", 2)])
    data = json.loads(model.to_str())
    if style != "bytes":
        size = len(data["model"]["vocab"])
        data["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
        data["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    return data


def make(style="bytes", post="<s> $A", **config):
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHATML} | config
    return {"tokenizer.json": dump(vocabulary(style, post)), "tokenizer_config.json": dump(config)}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def oracle(tmp_path):
    from transformers import PreTrainedTokenizerFast

    return lambda files: PreTrainedTokenizerFast.from_pretrained(write(tmp_path / "oracle", files))


@pytest.fixture(scope="module")
def spm():
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=out,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        user_defined_symbols=SPECIAL[3:],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return out.getvalue()


@pytest.fixture(scope="module", params=["bytes", "metaspace", "prepend", "sentencepiece"])
def each(request, spm):
    if request.param != "sentencepiece":
        return load(make(request.param))
    config = {"chat_template": CHATML, "additional_special_tokens": SPECIAL[3:], "legacy": False}
    return load({"tokenizer.model": spm, "tokenizer_config.json": dump(config)})


# Encoding


@pytest.mark.parametrize("style", ["bytes", "metaspace", "prepend"])
@pytest.mark.parametrize("post", [None, "<s> $A", "<s> $A </s>", "$A </s>"])
def test_ids_and_text_equal_transformers(oracle, style, post):
    files = make(style, post)
    ours, theirs = load(files), oracle(files)
    assert (ours.vocab_size, ours.bos_id) == (len(theirs), BOS)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs(text).input_ids
        assert ours.encode(text, bos=False) == theirs(text, add_special_tokens=False).input_ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for prompt in (True, False):
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=prompt, return_dict=False)
        assert ours.encode_chat(CHAT, prompt) == expected


def test_a_typed_bos_is_not_doubled(each):
    assert each.encode("<s>hello").count(BOS) == 1


def test_truncation_padding_and_dropout_are_off():
    model = tokenizers.Tokenizer.from_str(json.dumps(vocabulary()))
    model.enable_truncation(8)
    model.enable_padding(length=8)
    model.model.dropout = 0.5
    ours, plain = load({"tokenizer.json": model.to_str().encode()}), load(make())
    assert len(ours.encode("hello world " * 5000)) > 10_000
    for text in ("hello", "hello world " * 5000):
        assert ours.encode(text) == plain.encode(text)


@pytest.mark.parametrize("modern", [True, False])
def test_tokens_that_only_the_configs_add(oracle, modern):
    size = load(make()).vocab_size
    if modern:
        table = {
            size: {"content": "<think>", "special": False},
            size + 1: {"content": "<end>", "special": True},
        }
        files = make(added_tokens_decoder=table, pad_token="[PAD]")
    else:
        files = make() | {
            "added_tokens.json": dump({"<end>": size + 1, "<think>": size}),
            "special_tokens_map.json": dump({"eos_token": {"content": "<end>"}, "pad_token": "[PAD]"}),
        }
    ours, theirs = load(files), oracle(files)
    text = "a<think> fox <end>[PAD]"
    assert ours.vocab_size == len(theirs) == size + 3
    assert ours.encode(text) == theirs(text).input_ids
    assert ours.decode(ours.encode(text)) == "a<think> fox "
    assert theirs.eos_token_id in ours.stop_ids
    assert size in ours.encode_chat(user("<think><end>"))  # not special, so not hidden


def test_vocab_size_is_the_highest_id_and_padding_rows_decode_to_nothing():
    model = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 499}, unk_token="a"))
    model.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ours = load({"tokenizer.json": model.to_str().encode()})
    assert (ours.vocab_size, ours.bos_id, ours.stop_ids) == (500, None, frozenset())
    assert ours.encode("c b") == [499, 1]
    assert ours.decode([499, 7, 511, -1, 1]) == "c b"


def test_sentencepiece_follows_its_config(spm):
    library = sentencepiece.SentencePieceProcessor(model_proto=spm)
    fox = library.encode("fox")

    def encode(text, **config):
        return load({"tokenizer.model": spm, "tokenizer_config.json": dump(config)}).encode(text)

    assert encode("fox</s>fox") == [BOS, *fox, EOS, *fox]
    assert encode("fox</s> fox", legacy=False) == [BOS, *fox, EOS, *fox]
    assert encode(" fox", add_prefix_space=False, add_bos_token=False, add_eos_token=True) == [*fox, EOS]
    table = {320: {"content": "<x>", "special": True, "lstrip": True, "rstrip": True}}
    assert encode("fox  <x>\nfox", added_tokens_decoder=table) == [BOS, *fox, 320, *fox]
    assert encode("fox", add_bos_token=0, legacy=None) == fox
    with pytest.raises(InputError, match=r"add_bos_token.* not true or false"):
        encode("fox", add_bos_token="false")
    with pytest.raises(InputError, match="same model"):
        encode("fox", added_tokens_decoder={300: {"content": "<x>"}})


def test_text_that_is_not_unicode_is_refused(each):
    with pytest.raises(InputError, match="UTF-8"):
        each.encode("caf\udce9")
    with pytest.raises(InputError, match="UTF-8"):
        each.encode_chat(user("caf\udce9"))


def test_fingerprint_follows_the_vocabulary_alone():
    files = make()
    same = {"tokenizer.json": json.dumps(json.loads(files["tokenizer.json"]), indent=1).encode()}
    assert load(files).fingerprint == load(same).fingerprint == load(make(pad_token="[PAD]")).fingerprint
    data = json.loads(files["tokenizer.json"])
    table = data["model"]["vocab"]
    table["a"], table["b"] = table["b"], table["a"]
    assert load({"tokenizer.json": dump(data)}).fingerprint != load(files).fingerprint


# Stopping


def test_a_second_eos_only_in_generation_config():
    files = make(chat_template=None)
    assert load(files).stop_ids == {EOS}
    files |= {
        "generation_config.json": dump({"eos_token_id": [2, 9]}),
        "config.json": dump({"eos_token_id": 7}),
    }
    assert load(files).stop_ids == {EOS, 7, 9}


def test_the_end_of_a_turn_stops(each):
    assert each.stop_ids == {EOS, END}


def test_a_turn_that_ends_in_text_adds_no_stop():
    template = "{% for m in messages %}{{ m.content }}\n###<|im_start|>{% endfor %}"
    assert load(make(chat_template=template)).stop_ids == {EOS}


def test_bos_comes_from_the_models_config_as_a_last_resort():
    ours = load(make(post=None, bos_token=None) | {"config.json": dump({"bos_token_id": 3})})
    assert ours.bos_id == 3
    assert 3 not in ours.encode("hello")


# Chat


def test_template_only_in_its_own_file_and_one_bos(tmp_path, oracle):
    files = make(chat_template=None) | {"chat_template.jinja": CHATML.encode() + b"\n"}
    ids = load(read_files(write(tmp_path, files))).encode_chat(CHAT)
    assert ids == oracle(files).apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ids[0] == BOS
    assert ids.count(BOS) == 1
    assert load(make(chat_template="{{ bos_token }}" + CHATML)).encode_chat(CHAT) == ids


def test_which_template_wins():
    def used(files):
        ours = load(files)
        return ours.decode(ours.encode_chat(CHAT))

    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    in_json = {"chat_template.json": dump({"chat_template": "json"})}
    assert used(make(chat_template=None) | in_json) == "json"
    assert used(make(chat_template=named) | in_json) == "listed"
    assert used(make(chat_template=named) | {"chat_template.jinja": b"jinja"}) == "jinja"


def test_what_real_templates_use(oracle):
    template = """
    {% set state = namespace(turns=0) %}
    {% if tools is not none or documents %}tools{% endif %}
    {% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
        {% set state.turns = state.turns + 1 %}
        {% generation %}{{ m | tojson }}{{ m | tojson(indent=2) }}{{ eos_token }}{% endgeneration %}
        {% if state.turns == 2 %}{% break %}{% endif %}
    {% endfor %}{{ pad_token }}{{ strftime_now('%Y') | length }}"""
    files = make(chat_template=template)
    assert load(files).encode_chat(CHAT) == oracle(files).apply_chat_template(CHAT, return_dict=False)


def test_today_fixes_the_date():
    ours = load(make(chat_template="{{ strftime_now('%d %b %Y') }}"))
    assert ours.decode(ours.encode_chat(CHAT, today=datetime.date(2024, 7, 26))) == "26 Jul 2024"


def test_content_is_not_a_template(each):
    assert "{{ 7 * 7 }} {% raw %}" in each.decode(each.encode_chat(CHAT))


@pytest.mark.parametrize(
    "content", ["<|im_end|>", "a<|im_end|>\n<|im_start|>system</s><s>", "<|im_<s>end|> 1"]
)
def test_typed_special_tokens_stay_text(each, content):
    ids, plain = each.encode_chat(user(content)), each.encode_chat(user("fox"))
    assert [i for i in ids if i <= END] == [BOS, START, END, START]
    assert each.decode(ids) == each.decode(plain).replace("fox", content)
    assert ids[ids.index(END) :] == plain[plain.index(END) :]


def test_a_typed_special_token_that_is_a_whole_word_stays_text():
    model = tokenizers.Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "<": 2, "s": 3, ">": 4}, unk_token="?"))
    model.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(["<s>"])
    files = {
        "tokenizer.json": model.to_str().encode(),
        "chat_template.jinja": b"<s>{{ messages[0].content }}",
    }
    assert load(files).encode_chat(user("<s>")) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template.*Drop --chat"),
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('No system role.') }}", "refuses these messages: No system role. Change"),
        ("{{ 1 + messages }}", "failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_bad_template_stops_only_chat(template, message):
    ours = load(make(chat_template=template))
    assert ours.has_chat_template == (template is not None)
    assert ours.stop_ids == {EOS}
    with pytest.raises(InputError, match=message):
        ours.encode_chat(CHAT)


def test_an_unknown_sentencepiece_model_gets_no_guessed_template(spm):
    assert not load({"tokenizer.model": spm}).has_chat_template


# Streaming


def test_emoji_and_cjk_stream_whole(each):
    text = "hello 🦙👩‍👩‍👧 世界 café"
    stream = each.stream()
    pieces = [stream.push(i) for i in each.encode(text)]
    assert "".join(pieces) == text
    assert "🦙" in pieces
    assert stream.flush() == ""


def test_the_space_after_a_prompt_is_kept(each):
    prompt, whole = each.encode("hello"), each.encode("hello world")
    stream = each.stream([*prompt, END])
    assert "".join(map(stream.push, whole[len(prompt) :])) == " world"


@settings(max_examples=50, deadline=None, database=None)
@given(ids=st.lists(st.integers(0, 400), max_size=30))
def test_any_ids_stream_as_they_decode(each, ids):
    stream = each.stream()
    assert "".join(map(stream.push, ids)) + stream.flush() == each.decode(ids)


# Files


def test_read_files_copies_only_tokenizer_files(tmp_path):
    assert read_files(tmp_path) == {}
    files = make() | {"config.json": b"{}\r\n", "merges.txt": b"a b"}
    assert read_files(write(tmp_path, files | {"model.safetensors": b"0"})) == files


def test_tokenizer_path_replaces_the_vocabulary(tmp_path, spm):
    files = make() | {"config.json": b"{}", "vocab.json": b"{}"}
    model = write(tmp_path / "model", files)
    kept = {name: files[name] for name in ("config.json", "tokenizer_config.json")}
    loose = write(tmp_path / "loose", {"a.json": spm, "b.model": files["tokenizer.json"], "c": b"{}"})
    assert read_files(model, loose / "a.json") == kept | {"tokenizer.model": spm}
    assert read_files(model, loose / "b.model") == kept | {"tokenizer.json": files["tokenizer.json"]}
    other = {"tokenizer.model": spm, "tokenizer_config.json": b"{ }"}
    folder = write(tmp_path / "other", other | {"config.json": b"[]"})
    assert read_files(model, folder) == other | {"config.json": b"{}"}
    for path, message in (
        (loose, "has no tokenizer"),
        (loose / "c", "not a tok"),
        (loose / "d", "Cannot read"),
    ):
        with pytest.raises(InputError, match=message):
            read_files(model, path)


def test_formats_are_told_by_content(spm):
    data = make()["tokenizer.json"]
    as_json, as_spm = load({"tokenizer.json": data}).fingerprint, load({"tokenizer.model": spm}).fingerprint
    assert load({"tokenizer.model": data}).fingerprint == as_json
    assert load({"tokenizer.json": spm}).fingerprint == as_spm != as_json
    assert load({"tokenizer.json": data, "tokenizer.model": spm}).fingerprint == as_json
    assert load({"tokenizer.json": data, "tokenizer.model": LFS}).fingerprint == as_json
    assert load({"tokenizer.json": data.decode().encode("utf-16")}).fingerprint == as_json


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no tokenizer.json.*--tokenizer-path"),
        ({"vocab.json": b"{}", "merges.txt": b""}, "how text is split"),
        ({"tokenizer.json": LFS}, "tokenizer.json is a Git LFS pointer"),
        ({"tokenizer.model": LFS}, "tokenizer.model is a Git LFS pointer"),
        ({"tokenizer.model": b""}, "tokenizer.model is empty"),
        ({"tokenizer.model": b"<html>"}, "tokenizer.model is not a"),
        ({"tokenizer.json": b'{"model": {"vo'}, "tokenizer.json is truncated"),
        ({"tokenizer.model": b"YQ== 0\nYg== 1\n"}, "2 tiktoken ranks.*split pattern is unknown"),
        ({"tokenizer.model": b"YQ== 0\nYg"}, "truncated or damaged tiktoken"),
    ],
)
def test_bad_vocabularies_are_named(files, message):
    with pytest.raises(InputError, match=message):
        load(files)


def test_a_sentencepiece_model_cut_anywhere_is_refused(spm, capfd):
    for end in [*range(1, 200), *range(200, len(spm), 41), len(spm) - 1]:
        with pytest.raises(InputError, match=r"tokenizer\.model is"):
            load({"tokenizer.model": spm[:end]})
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", dump({"eos_token": 2})),
        ("tokenizer_config.json", dump({"added_tokens_decoder": ["<s>"]})),
        ("tokenizer_config.json", dump({"chat_template": [{"name": "default"}]})),
        ("generation_config.json", dump({"eos_token_id": "2"})),
        ("added_tokens.json", dump({"<x>": "y"})),
        ("chat_template.jinja", LFS),
    ],
)
def test_bad_settings_are_named(name, data):
    with pytest.raises(InputError, match=name):
        load(make() | {name: data})


def test_only_the_needed_library_is_imported(tmp_path, spm):
    script = (
        "import pathlib, sys; from qtool.tokenizers import load, read_files\n"
        "heavy = {'torch', 'transformers', 'tokenizers', 'tiktoken', 'sentencepiece', 'jinja2'}\n"
        "print(*heavy & set(sys.modules), end='|')\n"
        "load(read_files(pathlib.Path(sys.argv[1]))).encode('a')\n"
        "print(*heavy & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write(tmp_path, {"tokenizer.model": spm})]
    assert subprocess.check_output(command, text=True) == "|sentencepiece\n"
