"""The programs that the tests start on one rank or several: `python ranks_program.py NAME ARGUMENTS`."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import bibun as bb
from bibun import data, distributed, nn, optim
from bibun.backends.cpu.cores import thread_count
from bibun.distributed.reduction import AllReduce
from bibun.nn import functional

RANK, SIZE = distributed.rank(), distributed.size()


def make(hidden=8, clip=None):
    bb.seed(RANK)  # The ranks start apart, and would shuffle differently.
    model = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3))
    optimizer = distributed.data_parallel(optim.Adam(model.parameters(), lr=0.01))

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return distributed.all_reduce(loss.data, "mean")

    rng = np.random.default_rng(0)
    samples = data.ArrayDataset(rng.normal(size=(114, 5)).astype(np.float32), rng.integers(3, size=114))
    return model, optimizer, data.DataLoader(samples, 12, shuffle=True), step


def train(target, stop, variant="compiled", source=None):
    model, optimizer, loader, step = make(clip=0.1 if variant == "clipped" else None)
    parts, done = {"model": model, "optimizer": optimizer, "loader": loader, "random": bb.random}, 0
    if source:
        saved = bb.load(source)
        done = saved["done"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    if variant != "eager":
        step, AllReduce.evaluate = bb.compile(step), None  # Compiled code must not come back to Python for it.
    while done < int(stop):
        for batch in loader:
            loss, done = step(*batch), done + 1
            if done == int(stop):
                distributed.save({**parts, "done": done, "loss": float(loss)}, target)
                break
    weights = distributed.gather(model[0].weight.data[None])
    assert (weights == weights[0]).all()
    assert ("mpi4py" in sys.modules) == (SIZE > 1)


def collectives():
    own = np.arange(6.0).reshape(2, 3) * (RANK + 1) - RANK
    everyone = np.stack([np.arange(6.0).reshape(2, 3) * (rank + 1) - rank for rank in range(SIZE)])

    def combine(x):
        distributed.barrier()
        totals = [distributed.all_reduce(x.T, op) for op in ("sum", "mean", "max", "min")]
        return [*totals, distributed.broadcast(x, SIZE - 1), distributed.all_reduce(RANK)]

    for dtype in (np.float64, np.float16, np.int8, bool):
        stack = everyone.astype(dtype)
        expected = [getattr(stack, op)(axis=0).T for op in ("sum", "mean", "max", "min")]
        for function in (combine, bb.compile(combine)):
            for found, wanted in zip(
                function(own.astype(dtype)), [*expected, stack[-1], sum(range(SIZE))], strict=True
            ):
                np.testing.assert_array_equal(found, wanted)
                assert np.asarray(found).dtype == np.asarray(wanted).dtype
    # Each rank holds the odd value at another position.
    for odd, dtype in (np.nan, np.float32), (2**64 - 1, np.uint64), (255, np.uint8), (-0.0, np.float64):
        stack = np.ones((SIZE, SIZE), dtype)
        np.fill_diagonal(stack, odd)
        for function in (combine, bb.compile(combine)):
            _, _, most, least, sent, _ = function(stack[RANK])
            np.testing.assert_array_equal([most, least], [stack.max(axis=0), stack.min(axis=0)], strict=True)
            assert sent.tobytes() == stack[-1].tobytes()
    if SIZE > 1:  # A rank that survives its failure to send must not leave the others waiting.
        with pytest.raises(RuntimeError, match="disagree"):
            with contextlib.suppress(TypeError):
                distributed.broadcast(each for each in "a generator cannot be pickled")
            distributed.barrier()
    slope = bb.grad(lambda x: (distributed.all_reduce(x) * own).sum())(own)
    np.testing.assert_array_equal(slope, everyone.sum(axis=0))
    looped = bb.compile(lambda x: bb.scan(lambda x, _: (distributed.all_reduce(x), None), x, None, length=3)[0])
    np.testing.assert_array_equal(looped(own), everyone.sum(axis=0) * SIZE**2)
    assert distributed.broadcast({"from": RANK}) == {"from": 0}
    with pytest.raises(FileNotFoundError, match="no folder"):
        distributed.save({}, "absent/file")
    with pytest.raises(ValueError, match="op must be"):
        distributed.all_reduce(1, "product")


def shares():
    assert len(set(distributed.gather(bb.random.random()))) == 1
    loader = data.DataLoader(list(range(9)), 4, shuffle=True, generator=np.random.default_rng(RANK))
    batches = [distributed.gather(batch) for batch in loader]
    assert [len(batch) for batch in batches] == [4, 5] and len(loader) == 2
    assert sorted(np.concatenate(batches)) == list(range(9))
    assert [distributed.all_reduce(x.sum()) for x in data.DataLoader(np.arange(1, 6), 3)] == [6, 9]
    with pytest.raises(ValueError, match="2 ranks cannot share a batch of 1"):
        list(data.DataLoader(np.arange(6)))

    weight = bb.Parameter(0.0)
    optimizer = distributed.data_parallel(optim.SGD([weight], lr=1))
    for x in data.DataLoader(np.array([3.0, 6, 12]), 3):
        (distributed.all_reduce(np.sum(weight * x)) / distributed.all_reduce(len(x))).backward()
        optimizer.step()
    assert weight.item() == pytest.approx(-7)
    if RANK == 0:
        assert [len(batch) for batch in data.DataLoader(list(range(9)), 4, split=False)] == [4, 4, 1]

    masks = []
    for function in (functional.dropout, bb.compile(lambda x: functional.dropout(x))):
        bb.seed(0)
        masks.append(distributed.gather(function(np.ones((1, 4000)))))
    np.testing.assert_array_equal(*masks)
    assert 0.45 < np.mean(masks[0][0] == masks[0][1]) < 0.55

    x, rates = np.linspace(0, 2, 30), np.linspace(0.5, 2, 5)
    result = bb.fit(lambda x, rate: np.exp(-rate * x), x, distributed.share(np.exp(-rates[:, None] * x)), [1.0])
    np.testing.assert_allclose(distributed.gather(result.values["rate"]), rates, rtol=1e-6)

    os.environ.pop("BIBUN_NUM_THREADS", None)
    assert thread_count.__wrapped__() <= max(1, os.cpu_count() // SIZE)


def closures():
    weight = bb.Parameter(np.full(2, 1.0 + RANK))
    optimizer = distributed.data_parallel(optim.SGD([weight], lr=0.1 + RANK))
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        loss = (weight * (1.0 + 2 * RANK)).sum()
        loss.backward()
        return loss

    assert float(optimizer.step(closure).data) == 4
    schedule.step()
    optimizer.add_param_group({"params": [late := bb.Parameter(np.full(1, 5.0 + RANK))]})
    optimizer.step(closure)
    np.testing.assert_allclose([*weight.data, *late.data], [0.7, 0.7, 5])


def branches():
    def trained(wrap):
        weight, other = bb.Parameter(np.ones(2)), bb.Parameter(np.ones(2))
        optimizer = distributed.data_parallel(optim.SGD([weight, other], lr=0.1, momentum=0.9, weight_decay=0.1))

        @wrap
        def step(taken):
            optimizer.zero_grad()
            bb.cond(taken, lambda: (weight * other).sum() * (1 + RANK), lambda: other.sum()).backward()
            optimizer.step()

        for taken in (True, True, False, False, True):
            step(np.array(taken))
        with pytest.raises((ValueError, RuntimeError), match="the ranks"):
            step(np.array(RANK == 0))
        return weight.data

    np.testing.assert_allclose(trained(bb.compile), trained(lambda step: step), rtol=1e-12)


def children():
    code = "from bibun import distributed; distributed.barrier(); assert distributed.size() == 1"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    forked = multiprocessing.get_context("fork").Process(target=exec, args=(code, {}))
    forked.start()
    forked.join()
    assert forked.exitcode == 0
    assert distributed.all_reduce(1) == SIZE


def fail(how):
    model, _, loader, step = make(hidden=8 + RANK * (how == "model"))
    step = bb.compile(step)
    for count, batch in enumerate(loader):
        if count == 3:
            distributed.save(model, "last.safetensors")
        if count == 5 and RANK == 1:
            if how == "exception":
                raise OSError("the disk is gone")
            if how == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "exit":
                return
            model[0].bias.requires_grad = False
        step(*batch)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
