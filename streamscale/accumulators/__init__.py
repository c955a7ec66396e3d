"""Mergeable statistics: the accumulators of parts of a dataset merge into that of the whole."""
