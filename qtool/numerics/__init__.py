"""Quantized weights, and the grids of values that they lie on."""
