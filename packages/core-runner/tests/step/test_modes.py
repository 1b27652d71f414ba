"""Which modules a pass switches between train and eval mode."""

import pytest
from torch import nn
from torch.nn.functional import mse_loss
from toys import HookCallback, create_batches, fit, stop_at

from core_runner import Runner

LOADERS = {"train": create_batches(4, 4), "valid": create_batches(4)}


def create_model():
    backbone = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False)
    return nn.Sequential(backbone, nn.Dropout(), nn.Linear(4, 1))


def get_modes(model):
    return [module.training for module in model.modules()]


def record_training_modes(model, *, trained=None, callbacks=(), **options):
    """Return the modes of `model` at each step, and check that `train` restores them."""
    modes, initial_modes = [], get_modes(model)
    recorder = HookCallback(step_end=lambda _: modes.append(get_modes(model)))
    fit(LOADERS, model=trained or model, callbacks=[recorder, *callbacks], num_epochs=2, **options)
    assert get_modes(model) == initial_modes
    return modes


def test_frozen_backbone_stays_in_eval_mode(tmp_path):
    model, options = create_model(), {"logdir": tmp_path, "resume": "auto"}
    model[0].eval()
    model[1].eval()  # It has no parameters, so it is not frozen.
    modes = record_training_modes(model, callbacks=[stop_at(1)], **options)
    modes += record_training_modes(model, **options)
    assert modes == [[True, False, False, False, True, True]] * 4


@pytest.mark.parametrize("training", [False, True])
def test_model_with_one_mode_is_trained_wholly_in_train_mode(training):
    assert record_training_modes(create_model().train(training)) == [[True] * 6] * 4


def test_unfrozen_backbone_is_trained_in_train_mode_from_next_pass():
    model = create_model()
    model[0].eval()
    unfreeze = HookCallback(epoch_end=lambda _: model.requires_grad_())
    modes = record_training_modes(model, callbacks=[unfreeze])
    assert [all(each) for each in modes] == [False, False, True, True]


def test_frozen_reference_model_stays_in_eval_mode():
    class Distilling(Runner):
        def handle_batch(self, batch):
            return mse_loss(*(model(batch[0]) for model in self.model.values()))

    reference = create_model().requires_grad_(False).eval()
    models = nn.ModuleDict({"policy": create_model().eval(), "reference": reference})
    fit_options = {"trained": models, "runner": Distilling()}
    assert record_training_modes(reference, **fit_options) == [[False] * 6] * 4
    assert record_training_modes(models["policy"], **fit_options) == [[True] * 6] * 4
