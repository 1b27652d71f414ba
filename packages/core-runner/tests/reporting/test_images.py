"""`Runner.log_image`. Those of the trackers are tested in `test_trackers.py`."""

import io
import math

import numpy as np
import pytest
import torch
from toys import HookCallback, assert_equal, call_at_step, fit

from core_runner import CSVLogger, Runner, TensorBoardLogger


class ImageLogger:
    def __init__(self):
        self.calls = []

    def log_metrics(self, metrics, **_):
        pass

    def log_image(self, name, image, *, epoch, step):
        self.calls.append((name, image, epoch, step))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (torch.tensor([0, 7, 255], dtype=torch.uint8), [0, 7, 255]),
        (torch.tensor([-1, 0.2, 2, math.nan], requires_grad=True), [0, 51, 255, 0]),
        (torch.tensor([0.5, 1], dtype=torch.bfloat16), [128, 255]),
        (torch.tensor([False, True]), [0, 255]),
    ],
)
def test_logger_receives_uint8_pixels_at_the_current_step(values, expected, tmp_path):
    log = call_at_step(3, lambda runner: runner.log_image("sample", values.view(1, 1, -1)))
    fit(callbacks=[log], loggers=[CSVLogger(tmp_path / "log.csv"), logger := ImageLogger()])
    ((name, image, epoch, step),) = logger.calls
    assert (name, epoch, step) == ("sample", 1, 3)
    assert_equal(image, torch.tensor([[expected]], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("sample", torch.zeros(8, 8, 3), r"not \[8, 8, 3\].*permute"),
        ("sample", torch.zeros(1, 3, 8, 8), r"not \[1, 3, 8, 8\]"),
        ("sample", torch.zeros(1, 8, 8, dtype=torch.int64), r"not torch\.int64"),
        ("sample", np.zeros((1, 8, 8)), "not ndarray"),
        ("", torch.zeros(1, 8, 8), "non-empty string"),
    ],
)
def test_invalid_image_raises_without_a_logger(name, image, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(callbacks=[call_at_step(1, lambda runner: runner.log_image(name, image))])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_has_each_image_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pillow = pytest.importorskip("PIL.Image")
    image = torch.arange(24, dtype=torch.uint8).view(3, 2, 4)

    def train(*callbacks):
        log = HookCallback(step_end=lambda runner: runner.log_image("sample", image + runner.step))
        loggers = [TensorBoardLogger(tmp_path / "board")]
        fit(loggers=loggers, callbacks=[log, *callbacks], logdir=tmp_path, resume="auto")

    with pytest.raises(ZeroDivisionError):
        train(call_at_step(1, Runner.request_checkpoint), call_at_step(3, lambda _: 1 / 0))
    train()
    board = events.EventAccumulator(
        str(tmp_path / "board"), {"images": 0}, purge_orphaned_data=False
    )
    logged = board.Reload().Images("sample")
    assert [event.step for event in logged] == [1, 2, 3, 4]
    pixels = np.array(pillow.open(io.BytesIO(logged[-1].encoded_image_string)))
    assert_equal(torch.from_numpy(pixels).permute(2, 0, 1), image + 4)
