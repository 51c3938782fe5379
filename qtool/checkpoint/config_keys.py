"""The keys under which a config.json describes a quantization. This module does not import torch."""

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
