"""From a float checkpoint to a quantized one. Importing the plan does not import torch."""
