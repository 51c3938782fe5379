"""Calibration on transformers' own modules, for a `TransformersModel`."""
