"""Tuning: a slower stage after the block loop, which lowers the quantized model's KL from the original.

The original is the *teacher*, and the quantized model the *student*. docs/tuning.md describes the stage.
"""
