import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def launch(launcher, ranks, script, argument, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    python, mpirun = [sys.executable], "mpirun.openmpi --allow-run-as-root --oversubscribe"
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    program = [HERE / script, argument]
    command = {
        "openmpi": [*mpirun.split(), "-np", str(ranks), *python, *program],
        "mpich": ["mpirun.mpich", "-np", str(ranks), *python, *program],
        "torchrun": [*python, *torchrun.split(), f"--nproc-per-node={ranks}", *program],
        "multiprocessing": [*python, *program, str(ranks)],
    }[launcher]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    for rank in range(ranks):
        assert f"rank {rank} of {ranks} is right" in done.stdout


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("launcher", ["openmpi", "mpich", "torchrun", "multiprocessing"])
def test_every_call_matches_numpy(launcher, ranks, tmp_path):
    launch(launcher, ranks, "ranks.py", "arrays", tmp_path)


def test_every_call_works_in_place_on_tensors(tmp_path):
    launch("multiprocessing", 2, "ranks.py", "tensors", tmp_path)


@pytest.mark.parametrize(
    "launcher, ranks, transport",
    [("torchrun", 2, "shm"), ("torchrun", 3, "process group"), ("openmpi", 2, "mpi")],
)
def test_the_hook_trains_as_gloo_does(launcher, ranks, transport, tmp_path):
    launch(launcher, ranks, "ddp_ranks.py", transport, tmp_path)


@pytest.mark.parametrize(
    "launcher, ranks, case",
    [("torchrun", 3, "steps"), ("openmpi", 2, "searched"), ("torchrun", 2, "backend")],
)
def test_a_compiled_step_gives_the_result_of_one_process(launcher, ranks, case, tmp_path):
    launch(launcher, ranks, "step_ranks.py", case, tmp_path)
