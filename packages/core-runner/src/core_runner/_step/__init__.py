"""The optimizer step: forward and backward, precision, optimizers and schedulers."""
