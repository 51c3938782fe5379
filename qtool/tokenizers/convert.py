"""A SentencePiece model in tokenizer.json's terms. SentencePiece writes a space as the bar ▁."""

from collections.abc import Mapping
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
        "merges": merges_by_score(_scores(processor, vocabulary), vocabulary),
    }


def _scores(processor: SentencePieceProcessor, vocabulary: Mapping[str, int]) -> dict[str, float]:
    """Return the score of each piece that merging may give."""
    unmerged = (processor.is_control, processor.is_unknown, processor.is_byte)
    return {
        piece: processor.get_score(piece_id)
        for piece, piece_id in vocabulary.items()
        if not any(test(piece_id) for test in unmerged)
    }


def merges_by_score(scores: Mapping[str, float], vocabulary: Mapping[str, int]) -> list[list[str]]:
    """Return BPE's merges. Any two pieces that make a third are a merge, ranked by that third's score."""
    ranked = []
    for piece, score in scores.items():
        for cut in range(1, len(piece)):
            left = piece[:cut]
            right = piece[cut:]
            if left in vocabulary and right in vocabulary:
                # The highest score comes first. Ties go to the lower id, and then to the longer left half.
                order = (-score, vocabulary[piece], -cut)
                ranked.append((order, [left, right]))
    return [merge for _, merge in sorted(ranked)]
