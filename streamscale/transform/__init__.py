"""Applying a model to data in memory: frames, queries, arrays and rows."""
