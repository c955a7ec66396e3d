"""Running tasks: on threads, on an executor, or on Dask."""
