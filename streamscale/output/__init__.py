"""Planning, staging and committing output files, in full and incremental runs."""
