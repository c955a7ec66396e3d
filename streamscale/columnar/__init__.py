"""Conversion between Arrow or NumPy data and blocks, with groups, filters and weights."""
