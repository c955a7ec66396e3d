"""Exports to other libraries and languages, and imports of existing statistics."""
