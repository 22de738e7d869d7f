"""What each rank of a test does: `ranks.py CHECK`, under a launcher, or `ranks.py CHECK RANKS`."""

import gc
import math
import multiprocessing
import sys
import weakref

import numpy as np
import pytest
import shardwise

LENGTHS = [1000, 0, 7, 70_001]


def drawn(rank, seed, scale=1.0):
    rng = np.random.default_rng([rank, seed])
    return [rng.standard_normal(n, np.float32) * np.float32(scale) for n in LENGTHS]


def sparsified(x, threshold, top_k):
    if top_k:
        threshold = np.sort(abs(x))[-math.ceil(threshold * len(x))]
    return np.where(abs(x) >= np.float32(threshold), x, 0)


def assert_near_in_16_bits(found, parts, bits=11):
    assert np.isfinite(found).all()
    assert (abs(found - sum(parts)) <= 2.1 * 2.0**-bits * sum(map(abs, parts)) + 1e-6).all()


def check_every_call(world, wrap=lambda array: array):
    """`wrap` lends an array's memory as whatever the communicator is to get."""
    rank, ranks = world.global_rank, range(world.world_size)

    def everyone(seed, count=None, scale=1.0):
        arrays = drawn(rank, seed, scale)[:count]
        return arrays, [np.concatenate(drawn(it, seed, scale)[:count]) for it in ranks]

    for seed, (single, fused) in enumerate(
        [(world.synch, world.fused_synch), (world.synch, world.fusedSynch)]
    ):
        (one, ones), (many, manys) = everyone(seed, 1), everyone(seed + 2)
        single(wrap(one[0].reshape(10, 100)))
        fused([wrap(many[0]), wrap(many[1])], send=False)
        fused([wrap(many[2])], False)
        # The second time round they are all named again, as SINGA's optimiser does.
        fused(map(wrap, many if seed else many[3:]))
        world.wait()
        assert (one[0] == sum(ones)).all() and (np.concatenate(many) == sum(manys)).all()

    for single, fused in [
        (world.synch_half, world.fused_synch_half),
        (world.synchHalf, world.fusedSynchHalf),
    ]:
        (one, ones), (many, manys) = everyone(4, 1, scale=6e4), everyone(5)
        single(wrap(one[0]))
        fused([wrap(it) for it in many])
        world.wait()
        assert_near_in_16_bits(one[0], ones)
        assert_near_in_16_bits(np.concatenate(many), manys)
        assert (one[0] != sum(ones)).any()

    for threshold, top_k in [(1.5, False), (0.013, True)]:
        for call, count in [
            (lambda arrays, *rest: world.sparsification(*arrays, *rest), 1),
            (world.fused_sparsification, None),
            (world.fusedSparsification, None),
        ]:
            arrays, parts = everyone(6, count)
            call([wrap(it) for it in arrays], threshold, top_k)
            world.wait()
            wanted = sum(sparsified(it, threshold, top_k) for it in parts)
            assert (np.concatenate(arrays) == wanted).all()

            kept, left = np.zeros_like(wanted), [0 for _ in ranks]
            for step in range(3):
                arrays, parts = everyone(7 + step, count)
                call([wrap(it) for it in arrays], wrap(kept), threshold, top_k)
                world.wait()
                sent = [
                    sparsified(x + y, threshold, top_k) for x, y in zip(parts, left, strict=True)
                ]
                left = [x + y - z for x, y, z in zip(parts, left, sent, strict=True)]
                assert (np.concatenate(arrays) == sum(sent)).all() and (kept == left[rank]).all()


def check_arrays(world):
    check_every_call(world)
    assert world.local_rank == world.global_rank and world.bytes_sent > 0

    array = np.ones(1 << 20, np.float32)
    watcher = weakref.ref(array)
    world.synch(array)
    del array
    gc.collect()
    assert watcher() is not None
    world.wait()
    assert watcher() is None

    world.synch(np.ones(3 + world.global_rank, np.float32))
    with pytest.raises(shardwise.CommunicationError, match="disagree"):
        world.wait()
    world.synch(ones := np.ones(3, np.float32))
    world.wait()
    assert (ones == world.world_size).all()


def check_tensors(world):
    import torch

    check_every_call(world, torch.from_numpy)
    world.synch(weight := torch.nn.Parameter(torch.ones(2, 3)))
    world.wait()
    assert (weight == world.world_size).all()


def run(check, *place):
    with shardwise.Communicator(*place, 2000, timeout=120) as world:
        globals()[f"check_{check}"](world)
        sys.stdout.write(f"rank {world.global_rank} of {world.world_size} is right\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run(sys.argv[1])
    else:
        size, holder = int(sys.argv[2]), shardwise.NcclIdHolder()
        context = multiprocessing.get_context("spawn" if size == 2 else "fork")
        places = [(sys.argv[1], rank, size, holder) for rank in range(size)]
        processes = [context.Process(target=run, args=place) for place in places]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        sys.exit(any(process.exitcode for process in processes))
