"""One script under real torchrun: restarted after a lost rank, and across two machines."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import training
from support import (
    assert_bit_equal,
    find_free_port,
    read_output,
    run_python,
    run_ranks,
    start_command,
)

pytestmark = pytest.mark.slow

TORCHRUN = ("-m", "torch.distributed.run")


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory, ranks_device):
    logdir = tmp_path_factory.mktemp("uninterrupted")
    run_ranks(2, training.train, training.create_mixed_loader, data, logdir, ranks_device)
    return training.load_outcome(logdir)


def assert_ends_like(logdir, uninterrupted):
    states, log = training.load_outcome(logdir)
    assert_bit_equal(states, uninterrupted[0])
    assert_bit_equal(states["ending-0.pt"], states["ending-1.pt"])
    assert log == uninterrupted[1]


def test_run_that_loses_a_rank_is_restarted_and_ends_like_the_uninterrupted_one(
    uninterrupted, data, tmp_path, ranks_device
):
    run_python(
        *TORCHRUN,
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        *(training.__file__, data, tmp_path, ranks_device, 19),
    )
    assert (tmp_path / "killed").exists()
    assert_ends_like(tmp_path, uninterrupted)


def run_ip_command(command):
    subprocess.run(["ip", *command.split()], check=True, timeout=30)


@pytest.fixture
def machines():
    """Create two network namespaces, connected only by a veth pair."""
    names = [f"node{node}-{os.getpid()}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            run_ip_command(f"netns add {name}")
            cleanup.callback(run_ip_command, f"netns delete {name}")
        run_ip_command(
            f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"
        )
        for node, name in enumerate(names):
            run_ip_command(f"-netns {name} address add 192.0.2.{node + 1}/24 dev cable")
            run_ip_command(f"-netns {name} link set cable up")
            run_ip_command(f"-netns {name} link set lo up")
        yield names


@pytest.mark.skipif("not config.getoption('namespaces')", reason="needs --namespaces, as root")
def test_two_machines_end_like_two_local_ranks(
    machines, uninterrupted, data, tmp_path, ranks_device
):
    with ExitStack() as running:
        nodes = [
            running.enter_context(
                start_command(
                    *("ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=cable"),
                    *(f"CUDA_VISIBLE_DEVICES={node}", sys.executable, *TORCHRUN),
                    *("--nnodes=2", f"--node-rank={node}", "--master-addr=192.0.2.1"),
                    *(training.__file__, data, tmp_path, ranks_device),
                )
            )
            for node, name in enumerate(machines)
        ]
        for node in nodes:
            read_output(node)
    assert_ends_like(tmp_path, uninterrupted)
