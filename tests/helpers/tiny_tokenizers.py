"""Tiny tokenizers of each kind, as the files that a checkpoint holds."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
UNK, BOS, EOS, START, END = range(5)
CORPUS = ["the quick brown fox jumps over the lazy dog", "hello world, hello user and assistant 123"] * 4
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
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def user(content):
    return [{"role": "user", "content": content}]


def sentencepiece_model():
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
