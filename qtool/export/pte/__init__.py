"""ExecuTorch: the decoder as a `.pte`, on XNNPACK. Every module here but `limits` needs that package."""
