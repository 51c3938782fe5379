"""Text to ids and back, whole and streamed, judged against transformers."""

import json

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers

from qtool.data.encoding import sequences
from qtool.errors import InputError
from qtool.tokenizers import load
from tests.helpers.tiny_tokenizers import BOS, CHAT, END, EOS, dump, make, user, vocabulary

TEXTS = [
    "",
    " ",
    "hello world",
    " hello  world \n\n\tfox ",
    "🦙 世界, café 👩‍👩‍👧",
    "dog</s> fox<|im_end|>the",
]


@pytest.mark.parametrize("style", ["bytes", "metaspace", "prepend"])
@pytest.mark.parametrize("post", [None, "<s> $A", "<s> $A </s>", "$A </s>"])
def test_ids_and_text_equal_transformers(oracle, style, post):
    files = make(style, post)
    ours, theirs = load(files), oracle(files)
    assert (ours.vocab_size, ours.bos_id) == (len(theirs), BOS)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs(text).input_ids
        assert ours.encode(text, special_tokens=False) == theirs(text, add_special_tokens=False).input_ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for prompt in (True, False):
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=prompt, return_dict=False)
        assert ours.encode_chat(CHAT, prompt) == expected


def test_a_typed_bos_is_not_doubled(tokenizer):
    assert tokenizer.encode("<s>hello").count(BOS) == 1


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


def test_text_that_is_not_unicode_is_refused(tokenizer):
    with pytest.raises(InputError, match="UTF-8"):
        tokenizer.encode("caf\udce9")
    with pytest.raises(InputError, match="UTF-8"):
        tokenizer.encode_chat(user("caf\udce9"))


def test_fingerprint_follows_the_vocabulary_alone():
    files = make()
    same = {"tokenizer.json": json.dumps(json.loads(files["tokenizer.json"]), indent=1).encode()}
    assert load(files).fingerprint == load(same).fingerprint == load(make(pad_token="[PAD]")).fingerprint
    data = json.loads(files["tokenizer.json"])
    table = data["model"]["vocab"]
    table["a"], table["b"] = table["b"], table["a"]
    assert load({"tokenizer.json": dump(data)}).fingerprint != load(files).fingerprint


def test_emoji_and_cjk_stream_whole(tokenizer):
    text = "hello 🦙👩‍👩‍👧 世界 café"
    stream = tokenizer.stream()
    pieces = [stream.push(i) for i in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert "🦙" in pieces
    assert stream.flush() == ""


def test_the_space_after_a_prompt_is_kept(tokenizer):
    prompt, whole = tokenizer.encode("hello"), tokenizer.encode("hello world")
    stream = tokenizer.stream([*prompt, END])
    assert "".join(map(stream.push, whole[len(prompt) :])) == " world"


@pytest.mark.slow
@settings(max_examples=50, deadline=None, database=None)
@given(ids=st.lists(st.integers(0, 400), max_size=30))
def test_any_ids_stream_as_they_decode(tokenizer, ids):
    stream = tokenizer.stream()
    assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("post", "prefix"), [("<s> </s> $A", [BOS, EOS]), ("<s> $A </s>", [BOS]), ("$A </s>", [])]
)
def test_every_window_of_a_text_starts_with_the_whole_prefix(post, prefix):
    tokenizer = load(make(post=post))
    text = "the quick brown fox " * 8
    pieces = list(sequences(text, tokenizer, 6))
    assert len(pieces) > 1 and all(piece[: len(prefix)] == prefix for piece in pieces)
    bodies = [token for piece in pieces for token in piece[len(prefix) :]]
    assert bodies == tokenizer.encode(text, special_tokens=False)
