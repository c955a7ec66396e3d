"""Drift detection, warnings about training data, and the HTML report."""
