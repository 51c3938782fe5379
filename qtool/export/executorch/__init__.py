"""The decoder as a `.pte`, on XNNPACK. Only `constraints` and `rounding` import without ExecuTorch."""
