"""Gradient clipping and the optimizer update, as part of a compiled kernel."""
