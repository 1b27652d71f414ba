"""`request_pinned_memory` reaches every child that has it."""

import pickle

from loaders_combined import CombinedLoader


class PinningChild:
    is_requested = False

    def __iter__(self):
        return iter([self.is_requested])

    def request_pinned_memory(self):
        self.is_requested = True


def test_request_reaches_nested_children_and_skips_plain_ones():
    inner = CombinedLoader([PinningChild()])
    loader = CombinedLoader({"direct": PinningChild(), "nested": inner, "plain": range(1)})
    loader.request_pinned_memory()
    ((batch, _, _),) = loader
    assert batch == {"direct": True, "nested": ([True], 0, 0), "plain": 0}


def test_replacement_child_gets_the_request_only_after_one_was_made():
    loader = CombinedLoader([PinningChild()])
    loader.flattened = [PinningChild()]
    assert not loader.flattened[0].is_requested
    state = loader.state_dict()
    loader.request_pinned_memory()
    assert loader.state_dict() == state
    for one in (loader, pickle.loads(pickle.dumps(loader))):
        one.flattened = [PinningChild()]
        assert one.flattened[0].is_requested
