"""The training loop. `assembly.py` builds it, `loop.py` runs epochs, and `steps.py` one step."""
