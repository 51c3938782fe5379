"""qtool's own decoder: its config, its blocks, and loading it from a checkpoint."""
