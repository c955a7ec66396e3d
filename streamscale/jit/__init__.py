"""Compiling, caching and loading numba kernels."""
