"""Helpers that the tests of drift and of the report share."""

from dataclasses import replace

import streamscale as ss


def remove_sketches(scaler):
    """Return `scaler` as it would load from a scaler file of version 1."""
    columns = tuple(replace(column, sketch=None) for column in scaler._model.columns)
    return ss.Scaler(replace(scaler._model, columns=columns))


def get_drifted_columns(drift):
    return {finding.column for finding in drift.findings}


def get_finding_categories(drift):
    return {finding.kind for finding in drift.findings}
