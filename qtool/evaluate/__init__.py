"""Measuring a model: its closeness to another, its scores on tasks, and its speed."""
