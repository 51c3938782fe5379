"""qtool's own decoder: its config, its layers, and loading it from a checkpoint."""
