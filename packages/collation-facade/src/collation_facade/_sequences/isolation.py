"""Test whether a model keeps packed documents from attending to each other."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._utils.rng import preserve_rng_state


def validate_document_isolation(model: Callable[..., Any]) -> None:
    """Raise if the logits of a row's second document depend on the row's first document."""
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    device = next((parameter.device for parameter in module.parameters()), None)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), preserve_rng_state(device):
            # The second document follows two different first ones.
            outputs = [
                model(input_ids=positions.new_tensor([[*first, 1, 2, 3]]), position_ids=positions)
                for first in ([1, 2, 3], [3, 0, 0])
            ]
    finally:
        for submodule, training in modes.items():  # Parents come first.
            if submodule.training != training:
                submodule.train(training)  # An override may undo more, such as a merge of weights.
    first_logits, second_logits = (_get_logits(output)[0].float() for output in outputs)
    # Relative to the change in the first document's logits, so that their scale does not matter.
    difference = (first_logits - second_logits).abs()
    if difference[3:].max() > 1e-3 * difference[:3].max():
        raise ValueError(
            "the model lets packed documents attend to each other. For a transformers model, set "
            "model.config.use_cache = False and pass no attention_mask. If that does not help, "
            "it ignores position_ids in its attention mask: use BucketedLoader"
        )


def _get_logits(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
