"""What carries the calibration tokens through a model's blocks."""
