"""What the user asks for, checked as far as it can be without a model. Nothing here imports torch."""

from qtool.spec.load import load_spec, presets
from qtool.spec.quantspec import QuantSpec, parse_spec
from qtool.spec.schema import json_schema
from qtool.spec.scheme import Scheme
from qtool.spec.target import parse_device, parse_dtype

__all__ = [
    "QuantSpec",
    "Scheme",
    "json_schema",
    "load_spec",
    "parse_device",
    "parse_dtype",
    "parse_spec",
    "presets",
]
