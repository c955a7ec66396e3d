"""Parquet at the level of pages: reading columns and rewriting files, independently of scaling."""
