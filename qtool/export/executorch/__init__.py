"""The decoder as a `.pte`, on XNNPACK. Only `limits` and `rounding` import without ExecuTorch."""
