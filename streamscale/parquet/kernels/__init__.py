"""numba kernels over the bytes of a Parquet file.

numba checks no bounds, so each kernel validates every length and index that it reads from a file.
"""
