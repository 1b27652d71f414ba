"""Restores optimizers and schedulers, and applies the changes of an edited script."""
