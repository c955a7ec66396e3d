"""Rewriting a Parquet file with new values in some columns. Start at `rewriter.rewrite_file`.

Each column chunk takes one route: its bytes are copied, its pages are recompressed, the page
kernels transform it (`by_values` or `by_rows`), or pyarrow decodes and encodes it (`splicing`).
"""
