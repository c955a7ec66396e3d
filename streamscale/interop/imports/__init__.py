"""Scalers built from existing statistics or from a fitted scikit-learn transformer."""
