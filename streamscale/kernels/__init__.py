"""numba loops over plain arrays. They allocate no memory and release the GIL."""
