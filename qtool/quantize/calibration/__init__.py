"""Choosing calibration tokens, and gathering statistics from their activations."""
