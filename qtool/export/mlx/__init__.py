"""Folders for mlx-lm, which runs models on Apple's MLX."""
