"""Stored formats: the scaler file, and the records in the metadata of outputs."""
