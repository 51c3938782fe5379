"""What a manifest says of how much calibration text reached each expert."""

from qtool.formats.manifest import Manifest

FEW_TOKENS = 128
"""An expert that gets fewer is starved. Its statistics then rest mostly on other experts' tokens."""


def tokens_by_expert(manifest: Manifest) -> dict[str, int]:
    """Return the number of tokens that the router sent to each calibrated expert."""
    return {
        module.rpartition(".")[0]: layer.tokens
        for module, layer in manifest.layers.items()
        if layer.tokens is not None
    }


def describe_starved(manifest: Manifest) -> str | None:
    """Say how many experts were starved, or return None if none was."""
    counts = list(tokens_by_expert(manifest).values())
    starved = sum(count < FEW_TOKENS for count in counts)
    if not starved:
        return None
    words = f"{starved} of {len(counts)} experts got fewer than {FEW_TOKENS} calibration tokens"
    unreached = counts.count(0)
    return f"{words}, and {unreached} got none" if unreached else words


def describe_expert_tokens(manifest: Manifest) -> str | None:
    """Return a line for a summary, or None if the model has no calibrated experts."""
    counts = tokens_by_expert(manifest).values()
    if not counts:
        return None
    return describe_starved(manifest) or f"each got {min(counts):,} to {max(counts):,} calibration tokens"
