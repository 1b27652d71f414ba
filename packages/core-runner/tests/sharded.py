"""A model that can be sharded in several ways, and a run that uses it."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from toys import fit

from core_runner import init_distributed

CAN_SHARD = torch.__version__ >= "2.7"
needs_sharding = pytest.mark.skipif(not CAN_SHARD, reason="the runner refuses FSDP2 on torch 2.6")


def get_rank_and_size():
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Tower(nn.Module):
    """Its last layer has one row, so that all ranks but one have an empty shard of it."""

    def __init__(self, dropout=0.0, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 7), nn.Linear(7, 1)
        self.middle = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Dropout(dropout))
        if recompute:
            self.middle = checkpoint_wrapper(self.middle)

    def forward(self, features):
        return self.last(self.middle(self.first(features)))


MESHES = {}


def get_mesh(shape=None):
    shape = shape or (get_rank_and_size()[1],)
    if shape not in MESHES:
        names = ("replicate", "shard")[-len(shape) :]
        MESHES[shape] = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
    return MESHES[shape]


def shard(model, shape=None, **options):
    """Shard the model under a launcher, and leave it unsharded in a plain process."""
    if init_distributed("cpu"):
        for module in (*model.children(), model)[-2:]:
            fully_shard(module, mesh=get_mesh(shape), **options)
    return model


def gather_full_state(value):
    if isinstance(value, dict):
        return {key: gather_full_state(each) for key, each in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def train(model, loaders, optimizer=torch.optim.AdamW, **options):
    return fit(loaders, model=model, optimizer=optimizer(model.parameters(), lr=0.01), **options)


def get_training_state(runner):
    moments = runner.optimizer.state_dict()["state"]
    return gather_full_state(
        {"model": dict(runner.model.state_dict()), "moments": moments, "step": runner.step}
    )
