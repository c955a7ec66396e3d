"""A scaler in forms that run without streamscale."""
