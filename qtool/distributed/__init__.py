"""Several processes that quantize or run one model together."""
