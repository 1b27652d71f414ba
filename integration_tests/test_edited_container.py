"""An edited script whose schedulers are in a `ParameterSchedulerContainer`."""

from functools import partial
from pathlib import Path

import pytest

import scheduled
from collation_facade import ParameterSchedulerContainer
from core_runner import CheckpointError

train = partial(scheduled.train, verbose=False)
# The released packages saved it in `train(stop=7)`.
FORMAT_1 = Path(__file__).parent / "samples" / "scheduled-format-1.pt"


def nest_members(members):
    return [ParameterSchedulerContainer(members[:2]), ParameterSchedulerContainer(members[2:])]


@pytest.mark.parametrize("stop", [6, 7])
@pytest.mark.parametrize("arrange", [list, nest_members])
def test_same_members_resume_bit_for_bit(arrange, stop, tmp_path):
    train(stop=stop, logdir=tmp_path)
    values, weights = train()
    assert train(arrange=arrange, logdir=tmp_path, resume="auto") == (values[stop:], weights)


EDITS = {
    "a torch scheduler's setting": {"length": 20},
    "a function": {"power": 2},
    "a setting of the user's scheduler": {"slope": 3},
    "no cosine": {"arrange": lambda members: members[1:]},
    "no plateau": {"arrange": lambda members: members[:3]},
}


@pytest.mark.parametrize("stop", [6, 7])
@pytest.mark.parametrize("name", EDITS)
def test_edited_container_matches_run_started_with_edit(name, stop, tmp_path, capsys):
    train(stop=stop, logdir=tmp_path)
    values, _ = train(logdir=tmp_path, resume="auto", verbose=True, **EDITS[name])
    assert values == train(**EDITS[name])[0][stop:] != train()[0][stop:]
    assert "the script has changed" in capsys.readouterr().out


@pytest.mark.parametrize("edit", [{"rate": 0.3}, {"factor": 0.1}])
def test_new_learning_rate_or_factor_applies_to_next_reduction(edit, tmp_path):
    train(stop=6, logdir=tmp_path)
    values, _ = train(logdir=tmp_path, resume="auto", **edit)
    assert values == train(**edit)[0][6:] != train()[0][6:]


@pytest.mark.parametrize("edit", [{}, {"arrange": nest_members}, {"length": 20, "slope": 3}])
def test_format_1_keeps_its_values(edit, capsys):
    values, _ = train(resume=FORMAT_1, verbose=True, **edit)
    assert values == [pytest.approx(each) for each in train()[0][7:]]
    message = capsys.readouterr().out
    assert ("T_max was 12 and is now 20; Ramp's slope was 1" in message) == ("length" in edit)


@pytest.mark.parametrize("arrange", [lambda x: x[::-1], lambda x: x[1:]])
def test_format_1_refuses_other_members(arrange):
    with pytest.raises(CheckpointError, match=r"the schedulers were \['CosineAnnealingLR'"):
        train(resume=FORMAT_1, arrange=arrange)


def test_container_without_flattened_is_refused_on_resume(tmp_path, monkeypatch):
    train(stop=6, logdir=tmp_path)
    monkeypatch.delattr(ParameterSchedulerContainer, "flattened")  # As in release 0.2.
    with pytest.raises(CheckpointError, match="install collation-facade 0"):
        train(logdir=tmp_path, resume="auto")
