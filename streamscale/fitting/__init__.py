"""Pass 1: from a source to a model."""
