import pytest
import torch


def pytest_itemcollected(item):
    if item.path.parent.name == "compile":
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    torch.set_num_threads(1)
