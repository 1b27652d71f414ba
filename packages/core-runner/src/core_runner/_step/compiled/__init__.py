"""`train(compile=True)`. This package is imported only when a run requests it."""
