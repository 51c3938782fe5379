"""The GPU kernels' sources, and how they are built and launched. Only the Triton sources import Triton."""
