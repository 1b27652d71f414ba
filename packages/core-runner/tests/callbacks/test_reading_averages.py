"""`EMACallback.use_averaged_weights` and `read_weights(ema=True)`."""

import copy
from pathlib import Path

import pytest
import torch
from processes import run_on_ranks
from sharded import gather_full_state, get_mesh, needs_sharding
from torch import nn
from toys import HookCallback, assert_equal, create_batches, create_network, fit

from core_runner import CheckpointError, EMACallback, init_distributed, read_weights

BATCHES = create_batches(4, 4, 4)


def copy_weights(model):
    return copy.deepcopy(gather_full_state(dict(model.state_dict())))


def test_block_has_the_average_and_restores_the_weights_after_an_error():
    ema = EMACallback(0.5)
    with pytest.raises(RuntimeError, match="no average yet"), ema.use_averaged_weights():
        pass
    model = fit(model=create_network(), callbacks=[ema]).model
    model.load_state_dict(raw := copy_weights(create_network()))  # The block ignores a replacement.
    with pytest.raises(ZeroDivisionError), ema.use_averaged_weights():  # noqa: PT012
        averaged = copy_weights(model)
        raise ZeroDivisionError
    assert_equal(copy_weights(model), raw)
    ema.apply()
    assert_equal(averaged, copy_weights(model))
    assert not torch.equal(averaged["0.weight"], raw["0.weight"])


def test_block_inside_autocast_switches_the_weights_both_ways():
    ema = EMACallback(0.9)
    model, inputs = fit(model=create_network(), callbacks=[ema]).model.eval(), BATCHES[0][0]
    with ema.use_averaged_weights(), torch.autocast("cpu"):
        expected = model(inputs)
    with torch.autocast("cpu"):
        raw = model(inputs)
        with ema.use_averaged_weights():
            assert torch.equal(model(inputs), expected)
        assert torch.equal(model(inputs), raw)
    assert not torch.equal(raw, expected)


def create_tied_model(*, is_sharded):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    if is_sharded and init_distributed("cpu"):
        torch.distributed.fsdp.fully_shard(model, mesh=get_mesh())
    return model


def check_sampling_and_reading(logdir, is_sharded):
    def sample(runner):
        with ema.use_averaged_weights(), torch.no_grad():
            samples.append(model(BATCHES[0][0]))

    def train(model, *callbacks, **options):
        loaders = {"train": BATCHES, "valid": BATCHES[:1]}
        fit(loaders, model=model, callbacks=callbacks, divided=loaders, **options)
        return copy_weights(model)

    model, ema, samples = create_tied_model(is_sharded=is_sharded), EMACallback(0.5), []
    raw = train(model, ema, HookCallback(step_end=sample, loader_end=sample), logdir=logdir)
    assert_equal(raw, train(create_tied_model(is_sharded=is_sharded)))
    ema.apply()
    averaged = copy_weights(model)
    assert_equal(dict(read_weights(logdir, ema=True)), averaged)
    assert_equal(dict(read_weights(logdir)), raw)
    reference = create_tied_model(is_sharded=False)
    reference.load_state_dict(averaged)
    assert_equal(samples[-3:], [reference(BATCHES[0][0]).detach()] * 3)


def test_block_in_a_callback_leaves_training_unchanged_and_matches_the_checkpoint(tmp_path):
    check_sampling_and_reading(tmp_path, is_sharded=False)


@pytest.mark.slow
@needs_sharding
def test_sharded_average_matches_the_block_and_the_checkpoint(tmp_path):
    run_on_ranks(2, check_sampling_and_reading, tmp_path, True)


def test_read_average_has_the_dtypes_and_integer_buffers_of_the_model(tmp_path):
    model, ema = create_network().bfloat16(), EMACallback(0.5)
    fit(
        [(x.bfloat16(), y.bfloat16()) for x, y in BATCHES],
        model=model,
        callbacks=[ema],
        logdir=tmp_path,
    )
    ema.apply()
    assert_equal(read_weights(tmp_path, ema=True), model.state_dict())


@pytest.mark.parametrize("name", ["format-2.pt", "format-2-sharded"])
def test_average_is_read_from_released_checkpoints(name):
    samples = Path(__file__).parents[1] / "samples"
    expected = torch.load(samples / "format-2.pt", weights_only=True)["averages"]["ema"]["weights"]
    torch.testing.assert_close(dict(read_weights(samples / name, ema=True)), expected)


def test_reading_a_missing_average_raises(tmp_path):
    fit(logdir=tmp_path)
    with pytest.raises(CheckpointError, match="holds no moving average"):
        read_weights(tmp_path, ema=True)
