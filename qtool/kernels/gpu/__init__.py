"""The GPU kernels, and how they are compiled and launched.

cuda_kernel.py, triton_kernel.py and ops.py are what the rest of qtool calls. They describe each launch as a
`Launch`, whose code is in csrc/int4.cu or in the Triton sources: matmul.py, activations.py, attention.py and
pointwise.py. Those are imported at the first launch, so qtool starts without Triton.
"""
