"""Models and their tensors: device placement, modes, state dicts and gradients."""
