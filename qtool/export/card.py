"""The model card of a folder. People publish it, so it names no local path and no calibration file."""

import json
from typing import Any, Literal

from qtool.formats.manifest import Manifest, describe_kl

CARD = "README.md"

Library = Literal["transformers", "vllm", "mlx", "qtool"]


def model_card(manifest: Manifest, format: str, *, library: Library) -> bytes:
    """Return the card for a folder with this manifest. `library` is the most widely used that loads it."""
    is_standard = library != "qtool"
    metadata = [f"library_name: {library}", f"tags: [qtool, {format}]"]
    if manifest.revision:  # Only a model from the Hub has a revision.
        repository = "/".join(str(manifest.source).split("/")[:2])  # A GGUF's source names its file too.
        metadata.insert(0, f"base_model: {_quoted(repository)}")
    facts = [f"{key}: {_quoted(value)}" for key, value in _facts(manifest).items()]
    paragraphs = [
        "\n".join(["---", *metadata, "---"]),
        f"# A model in the {format} format" if is_standard else "# A model that only qtool loads",
        "Run it in vLLM, since transformers does not read its experts rightly."
        if library == "vllm"
        else None,
        _earlier_rounding(manifest),
        _quality(manifest),
        "qtool wrote it from:",
        "\n".join(["```yaml", *facts, "```"]),
        "The source's licence applies. `qtool.json` records what was done to each layer.",
    ]
    return ("\n\n".join(filter(None, paragraphs)) + "\n").encode()


def _quoted(value: object) -> str:
    """Return the value as JSON, with no backtick that could end the code block around it."""
    return json.dumps(value).replace("`", "\\u0060")


def _facts(manifest: Manifest) -> dict[str, Any]:
    """Return the parts of the manifest that the card shows."""
    data = manifest.data()
    facts = {key: data[key] for key in ("source", "revision", "adapter", "spec") if data.get(key)}
    if manifest.calibration:
        calibration = manifest.calibration.data()
        shown = ("sequences", "tokens", "seed")
        facts["calibration"] = {key: calibration[key] for key in shown if key in calibration}
    return facts


def _earlier_rounding(manifest: Manifest) -> str | None:
    if manifest.source_quantization is None:
        return None
    return f"Its source was quantized already, as {manifest.source_quantization}, and that loss remains."


def _quality(manifest: Manifest) -> str | None:
    """Return a paragraph on how close the model is to the original, if that was measured."""
    verification = manifest.verification
    if verification is None or manifest.kl is None:
        return None
    paragraph = (
        f"Its mean KL divergence from {manifest.kl_reference} is {manifest.kl_figure()} nats a token: "
        f"{describe_kl(manifest.kl)}."
    )
    if verification.top1_agreement is not None and verification.tokens is not None:
        paragraph += (
            f" The two pick the same next token at {verification.top1_agreement:.1%} "
            f"of {verification.tokens} held-out positions."
        )
    return paragraph
