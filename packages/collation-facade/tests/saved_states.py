import io

import torch


def save_state(loader):
    """Return the loader's state after a round trip through `torch.save`."""
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)
