"""File systems, URLs and the retry policy for remote requests."""
