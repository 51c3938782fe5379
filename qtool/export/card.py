"""The model card of a folder. People publish it, so it names no local path and no calibration file."""

import json
from collections.abc import Mapping
from typing import Any

from qtool.formats.manifest import describe_kl, recorded_kl

CARD = "README.md"
_CALIBRATION_FACTS = ("sequences", "tokens", "seed")


def _quoted(value: object) -> str:
    """JSON, with no mark that could end the block that it stands in."""
    return json.dumps(value).replace("`", "\\u0060")


def _facts(record: Mapping[str, Any]) -> dict[str, Any]:
    facts = {key: record[key] for key in ("source", "revision", "adapter", "spec") if record.get(key)}
    calibration = record.get("calibration")
    if isinstance(calibration, dict):
        facts["calibration"] = {key: calibration[key] for key in _CALIBRATION_FACTS if key in calibration}
    return facts


def _quality(record: Mapping[str, Any]) -> list[str]:
    """A paragraph on how close the model is to the original, if that was measured."""
    kl = recorded_kl(record)
    if kl is None:
        return []
    figure = f"about {kl:.3g}" if record["verification"].get("estimated") else f"{kl:.3g}"
    sentences = [f"Its mean KL divergence from the original is {figure} nats a token: {describe_kl(kl)}."]
    match record["verification"]:
        case {"top1_agreement": float(share) | int(share), "tokens": int(tokens)}:
            sentences.append(
                f"The two pick the same next token at {share:.1%} of {tokens} held-out positions."
            )
    return [" ".join(sentences)]


def model_card(record: Mapping[str, Any], format: str, *, is_standard: bool = True) -> bytes:
    """The card for a folder with this manifest. Only qtool loads a folder that is not standard."""
    metadata = [f"library_name: {'transformers' if is_standard else 'qtool'}", f"tags: [qtool, {format}]"]
    if record.get("revision"):
        metadata.insert(0, f"base_model: {_quoted(record['source'])}")
    facts = [f"{key}: {_quoted(value)}" for key, value in _facts(record).items()]
    paragraphs = [
        "\n".join(["---", *metadata, "---"]),
        f"# A model in the {format} format" if is_standard else "# A model that only qtool loads",
        *_quality(record),
        "qtool wrote it from:",
        "\n".join(["```yaml", *facts, "```"]),
        "The source's licence applies. `qtool.json` records what was done to each layer.",
    ]
    return ("\n\n".join(paragraphs) + "\n").encode()
