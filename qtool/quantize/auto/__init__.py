"""`linear:auto`, which chooses each layer's scheme to meet a budget."""
