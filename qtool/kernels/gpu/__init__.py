"""The GPU kernels, and how they are compiled and launched.

cuda_kernel.py, triton_kernel.py and ops.py are what the rest of qtool calls. They describe each launch as a
`Launch`, whose code is in csrc/int4/ or in a Triton source. ops.py takes its larger ops from the modules
whose names end in _ops. triton_kernel.py packs weights with layout.py, and takes its tiles from
tile_sizes.py. The Triton sources are imported at the first launch, so qtool starts without Triton:

    products       matmul.py, expert_matmul.py, activations.py
    between them   attention.py, routing.py, convolution.py, delta_rule.py, pointwise.py
    after them     sampling.py
    for products   tiles.py, dequantize.py, epilogue.py
    for attention  attention_steps.py, rotation.py, kv_cache.py, softmax.py
    for all        sequences.py, ordering.py, numbers.py, ptx.py

optimizations.py has the switches of what is fused, and of launches that begin early.
"""
