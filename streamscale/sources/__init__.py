"""Discovering files, resolving their schema, and reading every supported kind of data."""
