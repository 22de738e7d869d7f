import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shardwise
import torch


def ones(*shape):
    return np.ones(shape, np.float32)


def interrupt_soon():
    """It fires only if the main thread lets go of the GIL."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


def pair(timeout=60):
    holder = shardwise.IdHolder()
    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(lambda it: shardwise.Communicator(it, 2, holder, timeout=timeout), [0, 1])
        )


@pytest.mark.parametrize(
    "wrong, kind, cause",
    [
        ([1.0], TypeError, "not list"),
        (np.ones(3), TypeError, "float32, not float64"),
        (np.ones(3, ">f4"), TypeError, "float32, not >f4"),
        (np.broadcast_to(ones(3), 3), ValueError, "read-only"),
        (ones(4, 4)[:, ::2], ValueError, "not contiguous"),
        (ones(4, 4).T, ValueError, "not contiguous"),
        (torch.ones(3, dtype=torch.bfloat16), TypeError, "bfloat16"),
        (torch.ones(3).to_sparse(), TypeError, "dense"),
        (torch.ones(4, 4).T, ValueError, "not contiguous"),
        (torch.ones(3, device="meta"), ValueError, "not on meta"),
    ],
)
def test_an_array_that_cannot_be_summed_in_place_is_refused(wrong, kind, cause):
    world = shardwise.Communicator(100)
    for call in (world.synch, lambda it: world.fused_synch([ones(2), it])):
        with pytest.raises(kind, match=cause):
            call(wrong)


def test_other_mistakes_are_named():
    world, array = shardwise.Communicator(), ones(8)
    assert (world.global_rank, world.world_size, world.transport) == (0, 1, "none")
    for call, kind, cause in [
        (lambda: world.fused_synch([array, array[2:]]), ValueError, "share memory"),
        (lambda: world.fused_synch(ones(2, 2)), TypeError, "a list of arrays"),
        (lambda: world.sparsification(array, ones(3), 0.1), ValueError, "has 3 values"),
        (lambda: world.sparsification(array, threshold=2, top_k=True), ValueError, "at most 1"),
        (lambda: shardwise.Communicator(2, 2, shardwise.IdHolder()), ValueError, "no rank 2"),
        (lambda: shardwise.Communicator(0, 2, "id"), TypeError, "IdHolder"),
        (lambda: shardwise.Communicator(timeout=0), ValueError, "positive"),
        (lambda: shardwise.torch.comm_hook("zip"), ValueError, "topk:FRACTION"),
        (lambda: shardwise.torch.comm_hook(), RuntimeError, "init_process_group"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    world.close()
    with pytest.raises(ValueError, match="closed"):
        world.synch(array)


def test_ctrl_c_ends_a_join_and_a_wait_and_the_other_rank_is_told():
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        shardwise.Communicator(0, 2, shardwise.IdHolder())

    first, second = pair()
    first.synch(ones(5))
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        first.wait()
    second.synch(ones(5))
    with pytest.raises(shardwise.CommunicationError, match="rank 0 has died or left"):
        second.wait()


def test_a_rank_that_hangs_is_named():
    first, _second = pair(timeout=1)
    first.synch(ones(5))
    with pytest.raises(shardwise.CommunicationError, match="rank 1 has not answered"):
        first.wait()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_are_summed_over_nccl():
    world, values = shardwise.Communicator(), torch.arange(10.0, device="cuda")
    halves, sparse = values + 2**-12, values.clone()
    world.synch(values)
    world.synch_half(halves)
    world.fused_sparsification([sparse[:4], sparse[4:]], 0.2, True)
    world.wait()
    assert values.tolist() == list(range(10)) and halves.tolist()[1:] == list(range(1, 10))
    assert sparse.tolist() == [0] * 8 + [8, 9]
