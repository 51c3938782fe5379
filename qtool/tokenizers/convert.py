"""A SentencePiece model in tokenizer.json's terms."""

from typing import Any

from sentencepiece import SentencePieceProcessor

SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND_BAR = {"type": "Prepend", "prepend": "▁"}
PIECE_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ],
}


def bpe_model(data: bytes) -> dict[str, Any]:
    """Return the `model` field. Any two pieces that make a third are a merge, ranked by that one's score."""
    processor = SentencePieceProcessor(model_proto=data)
    vocabulary = {processor.id_to_piece(i): i for i in range(processor.vocab_size())}
    ranked = []
    for piece, i in vocabulary.items():
        if processor.is_control(i) or processor.is_unknown(i) or processor.is_byte(i):
            continue
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in vocabulary and right in vocabulary:
                ranked.append((-processor.get_score(i), i, -cut, [left, right]))
    return {
        "type": "BPE",
        "unk_token": processor.id_to_piece(processor.unk_id()),
        "fuse_unk": True,
        "byte_fallback": "<0x00>" in vocabulary,
        "vocab": vocabulary,
        "merges": [merge for *_, merge in sorted(ranked)],
    }
