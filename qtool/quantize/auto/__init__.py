"""`linear:auto`, which chooses each linear's scheme to meet a budget."""
