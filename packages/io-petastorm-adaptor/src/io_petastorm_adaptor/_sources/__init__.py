"""Resolves a `source` argument to a snapshot: its Parquet files, partitions and deleted rows."""
