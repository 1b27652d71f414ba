"""Decodes Parquet pages directly, where pyarrow has no API for it."""
