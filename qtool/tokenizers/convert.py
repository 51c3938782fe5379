"""A SentencePiece model in tokenizer.json's terms. SentencePiece writes a space as the bar ▁."""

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
    """Return the `model` field of a tokenizer.json, given the bytes of a SentencePiece model."""
    processor = SentencePieceProcessor(model_proto=data)
    vocabulary = {processor.id_to_piece(piece_id): piece_id for piece_id in range(processor.vocab_size())}
    return {
        "type": "BPE",
        "unk_token": processor.id_to_piece(processor.unk_id()),
        "fuse_unk": True,
        "byte_fallback": "<0x00>" in vocabulary,
        "vocab": vocabulary,
        "merges": _merges(processor, vocabulary),
    }


def _merges(processor: SentencePieceProcessor, vocabulary: dict[str, int]) -> list[list[str]]:
    """Return BPE's merges. Any two pieces that make a third are a merge, ranked by that third's score."""
    ranked = []
    for piece, piece_id in vocabulary.items():
        if processor.is_control(piece_id) or processor.is_unknown(piece_id) or processor.is_byte(piece_id):
            continue
        for cut in range(1, len(piece)):
            left = piece[:cut]
            right = piece[cut:]
            if left in vocabulary and right in vocabulary:
                # The highest score comes first. Ties go to the lower id, and then to the longer left half.
                order = (-processor.get_score(piece_id), piece_id, -cut)
                ranked.append((order, [left, right]))
    return [merge for _, merge in sorted(ranked)]
