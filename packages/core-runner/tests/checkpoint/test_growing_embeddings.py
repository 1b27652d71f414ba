"""`warm_start` with `grow_embeddings=True`, and the loader protocol's `check_encodings`."""

import copy
from functools import partial

import pytest
import torch
from processes import run_on_ranks
from sharded import CAN_SHARD, gather_full_state, get_rank_and_size, shard
from torch import nn, optim
from toys import HookCallback, ShufflingLoader, assert_equal, fit, stop_at

from core_runner import CheckpointError, EMACallback, read_weights


class Recommender(nn.Module):
    """Its output layer is tied to its embedding table, unless the gradients are sparse."""

    def __init__(self, row_count, *, sparse=False, width=4):
        super().__init__()
        torch.manual_seed(row_count)
        self.table = nn.Embedding(row_count, width, sparse=sparse)
        self.output = nn.Identity() if sparse else nn.Linear(width, row_count, bias=False)
        if not sparse:
            self.output.weight = self.table.weight

    def forward(self, ids):
        return self.output(self.table(ids)).mean(1, keepdim=True)


def get_table_state(runner):
    """Return a copy of the table's weight and of its optimizer state, as dense full tensors."""
    weight = runner.model.table.weight
    state = gather_full_state({"weight": weight.detach(), **runner.optimizer.state[weight]})
    return {k: v.to_dense().clone() if torch.is_tensor(v) else v for k, v in state.items()}


def train(model, create_optimizer=optim.Adam, *, callbacks=(), **options):
    """Train on every id, and return the table's state before and after."""
    ids, states = torch.arange(model.table.num_embeddings), []
    record = HookCallback(experiment_start=lambda runner: states.append(get_table_state(runner)))
    runner = fit(
        [(ids, ids[:, None] / 7)] * 3,
        model=model,
        optimizer=create_optimizer(model.parameters(), lr=0.1),
        callbacks=[record, *callbacks],
        divided="train",
        **options,
    )
    return states[0], get_table_state(runner)


def assert_grown(grown, saved, initial_values):
    """Assert that `grown` has the rows of `saved`, followed by `initial_values` or by zeros."""
    assert grown.keys() == saved.keys()
    for name, value in saved.items():
        if name in ("step", "col_var", "eta", "mu", "mu_product"):
            assert_equal(grown[name], value)
        else:
            new_rows = torch.zeros(4, *value.shape[1:]) + initial_values.get(name, 0)
            assert_equal(grown[name], torch.cat([value, new_rows]))


OPTIMIZERS = {
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "Adam": partial(optim.Adam, amsgrad=True),
    "Adamax": optim.Adamax,
    "ASGD": optim.ASGD,
    "NAdam": optim.NAdam,
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Rprop": optim.Rprop,
    "SGD": partial(optim.SGD, momentum=0.9),
    "sparse SGD": partial(optim.SGD, momentum=0.9),
    "sparse Adam": optim.SparseAdam,
}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_grown_table_keeps_saved_rows_and_initializes_new_ones(name, tmp_path):
    create_model = partial(Recommender, sparse=name.startswith("sparse"))
    _, saved = train(create_model(5), OPTIMIZERS[name], logdir=tmp_path)
    model = create_model(9)
    new_weights = model.table.weight.detach()[5:].clone()
    grown, trained = train(model, OPTIMIZERS[name], warm_start=tmp_path, grow_embeddings=True)
    assert_grown(grown, saved, {"weight": new_weights, "sum": 0.5, "step_size": 0.1})
    assert (trained["weight"] != grown["weight"]).any(1).all()


def test_grown_run_with_a_moving_average_resumes_exactly(tmp_path):
    def train_grown(logdir, *callbacks):
        options = {"warm_start": tmp_path / "first", "grow_embeddings": True, "resume": "auto"}
        train(Recommender(9), callbacks=[EMACallback(0.5), *callbacks], logdir=logdir, **options)
        return read_weights(logdir), read_weights(logdir, ema=True)

    train(Recommender(5), callbacks=[EMACallback(0.5)], logdir=tmp_path / "first")
    train_grown(tmp_path / "resumed", stop_at(1))
    assert_equal(train_grown(tmp_path / "resumed"), train_grown(tmp_path / "uninterrupted"))


class AnchoredSGD(optim.SGD):
    """Its state starts from the parameter, as that of the schedule-free optimizers does."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("anchor", parameter.detach().clone())
        super().step()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Recommender(9), {}, r"\(5, 4\).*\(9, 4\).*pass grow_embeddings=True"),
        (Recommender(4), {"grow_embeddings": True}, r"\(5, 4\).*\(4, 4\)$"),
        (Recommender(9, width=3), {"grow_embeddings": True}, r"\(5, 4\).*\(9, 3\)$"),
        (Recommender(9), {"grow_embeddings": True}, "optimizer state 'anchor'"),
    ],
)
def test_table_that_cannot_grow_raises(model, options, message, tmp_path):
    train(Recommender(5), AnchoredSGD, logdir=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        train(model, AnchoredSGD, warm_start=tmp_path, **options)


def test_grow_embeddings_with_a_resume_path_raises(tmp_path):
    with pytest.raises(ValueError, match="pass the checkpoint as warm_start"):
        train(Recommender(5), resume=tmp_path, grow_embeddings=True)


def check_growth_on_ranks(directory, saved_in_one_process):
    def create_model(row_count, is_sharded):
        model = Recommender(row_count)
        if not is_sharded and get_rank_and_size()[0]:
            model.table.weight.detach().zero_()  # DDP must take the new rows from rank 0.
        return torch.distributed.fsdp.fully_shard(model) if is_sharded else model

    shard(nn.Linear(1, 1))  # Initializes the process group.
    sources = {directory / "single": saved_in_one_process}
    for is_sharded in sorted({False, CAN_SHARD}):
        logdir = directory / str(is_sharded)
        sources[logdir] = train(create_model(5, is_sharded), logdir=logdir)[1]
    new_weights = Recommender(9).table.weight.detach()[5:]
    for is_sharded in sorted({False, CAN_SHARD}):
        for source, saved in sources.items():
            options = {"warm_start": source, "grow_embeddings": True}
            grown, _ = train(create_model(9, is_sharded), callbacks=[EMACallback(0.5)], **options)
            assert_grown(grown, saved, {"weight": new_weights})
    return sources


@pytest.mark.slow
def test_tables_grow_between_any_shardings_and_world_sizes(tmp_path):
    _, saved = train(Recommender(5), logdir=tmp_path / "single")
    sources, _ = run_on_ranks(2, check_growth_on_ranks, tmp_path, saved)
    for source, saved in sources.items():
        grown, _ = train(Recommender(9), warm_start=source, grow_embeddings=True)
        assert_grown(grown, saved, {"weight": Recommender(9).table.weight.detach()[5:]})


class CheckingLoader(ShufflingLoader):
    def check_encodings(self, states):
        self.checked_states = copy.deepcopy(states)
        raise ValueError("the ids differ")


class Wrapper:
    def __init__(self, loader):
        self.flattened = [loader]

    def __iter__(self):
        return iter(self.flattened[0])


@pytest.mark.parametrize("argument", ["warm_start", "resume"])
def test_check_encodings_gets_the_saved_states_and_can_refuse(argument, tmp_path):
    fit(saved_loader := CheckingLoader(4, 2), logdir=tmp_path)
    loader = CheckingLoader(4, 2)
    options = {argument: tmp_path, "restart_loaders": argument == "resume"}
    with pytest.raises(CheckpointError, match=r"loader 'train_new'.*the ids differ"):
        fit({"train_new": Wrapper(loader)}, num_epochs=2, **options)
    assert (loader.checked_states, loader.delivered) == ([saved_loader.state_dict()], 0)
