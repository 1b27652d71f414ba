"""A minimal implementation of the callback protocol. Each loader is given as its batch count."""

import json
import math


class MinimalRunner:
    protocol_version = 1
    STEP_SECONDS = 4.0  # Evaluation takes time too, but `elapsed` excludes it.
    SAVED = ("epoch", "step", "elapsed", "remaining", "position", "log")

    def __init__(self, callbacks, loaders, num_epochs=None, max_steps=None, **attributes):
        self.callbacks, self.loaders = callbacks, loaders
        self.num_epochs, self.max_steps = num_epochs, max_steps or math.inf
        self.valid_loader = self.valid_metric = self.minimize_valid_metric = None
        self.epoch = self.step = self.position = 0
        self.elapsed, self.loader_key = 0.0, None
        self.remaining = None  # Between epochs.
        self.requested, self.log, self.checkpoints = [], [], []
        vars(self).update(attributes)

    def skip_loader(self, name):
        self.remaining.remove(name)

    def request_evaluation(self, name):
        assert not name.startswith("train")
        self.requested.append(name)

    def record(self, event):
        self.log.append([event, self.epoch, self.step])

    def list_epochs(self, event):
        return [epoch for name, epoch, _ in self.log if name == event]

    def list_steps(self, event):
        return [step for name, _, step in self.log if name == event]

    def run(self, checkpoint=None):
        if checkpoint is not None:
            counters, states = json.loads(checkpoint)
            vars(self).update(counters)
            for callback, state in zip(self.callbacks, states, strict=False):
                callback.load_state_dict(state)
        self._fire("on_experiment_start")
        while self.step < self.max_steps and (
            self.remaining is not None or self.epoch != self.num_epochs
        ):
            self._run_epoch()
        self._fire("on_experiment_end")
        self._process_requests()
        return self

    def _run_epoch(self):
        if self.remaining is None:
            self.epoch += 1
            self.remaining = list(self.loaders)
            self._fire("on_epoch_start")
        while self.remaining:
            name = self.remaining[0]
            if not self.position:
                self._start_pass(name)
            while name.startswith("train") and self.position < self.loaders[name]:
                self.position += 1
                self.step += 1
                self.elapsed += self.STEP_SECONDS
                self._fire("on_step_end")
                self._process_requests()
                if self.step == self.max_steps:
                    return
            self.position = 0
            del self.remaining[0]
        self.remaining = None
        self._fire("on_epoch_end")
        self._process_requests()

    def _start_pass(self, name):
        self.loader_key = name
        self.record(name)
        self._fire("on_loader_start")

    def _process_requests(self):
        while self.requested:
            self._start_pass(self.requested.pop(0))
        counters = {name: getattr(self, name) for name in self.SAVED}
        states = [callback.state_dict() for callback in self.callbacks]
        self.checkpoints.append(json.dumps([counters, states]))

    def _fire(self, hook):
        for callback in self.callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(self)
