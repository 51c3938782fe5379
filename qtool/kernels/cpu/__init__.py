"""The C++ kernels, and how they are compiled and called."""
