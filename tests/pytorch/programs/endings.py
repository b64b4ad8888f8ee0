"""How a job ends, well or badly. Each scene gets three ranks, forked so as to import only once.

No launcher is there to stop the survivors, so they must find out for themselves.
"""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

SIZE = 3
SECOND = timedelta(seconds=1)
#: Longer than a rank may live, so that what passes did not wait for it.
FOR_EVER = timedelta(seconds=600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def scene_killed_in_a_collective(rank, join, store):
    join()
    dist.barrier()
    if rank == 2:
        store.wait(["0", "1"])
        die()
    receive = dist.irecv(torch.empty(1), 1 - rank)
    work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
    future = work.get_future()
    store.set(str(rank), "")
    for wait in work.wait, future.wait, receive.wait, dist.barrier:
        with pytest.raises(RuntimeError, match="rank 2 was lost"):
            wait()
    dist.destroy_process_group()


def scene_killed_under_ddp(rank, join, store):
    join()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    if rank == 0:
        store.wait(["1", "2"])
        die()
    store.set(str(rank), "")
    with pytest.raises(RuntimeError, match="rank 0 was lost"):
        loss.backward()


def scene_uncaught_exception(rank, join, store):
    join()
    if rank == 1:
        store.wait(["0", "2"])
        dist.all_reduce(torch.ones(1), async_op=True)
        raise ZeroDivisionError
    store.set(str(rank), "")
    with pytest.raises(RuntimeError, match="rank 1 "):
        dist.recv(torch.empty(1), 1)


def scene_timeouts(rank, join, store):
    join()
    hasty = dist.new_group(timeout=FOR_EVER)
    hasty.set_timeout(SECOND / 2)
    if rank == 1:
        store.wait(["0", "2"])
        return
    with pytest.raises(
        RuntimeError, match=r"rank 1 with tag 3 in group '1' timed out after 0\.5 s"
    ):
        dist.recv(torch.empty(1), 1, hasty, tag=3)
    work = dist.all_reduce(torch.ones(1), group=hasty, async_op=True)
    with pytest.raises(RuntimeError, match="all_reduce in group '1' timed out"):
        work.wait(SECOND / 100)
    with pytest.raises(RuntimeError, match="rank 1 did not call all_reduce"):
        work.wait()
    with pytest.raises(RuntimeError, match="rank 1 did not call barrier"):
        dist.barrier(timeout=SECOND / 2)
    store.set(str(rank), "")


def scene_missing_rank(rank, join, store):
    store.set(str(rank), "")
    store.wait(["0", "1", "2"])
    if rank != 2:
        with pytest.raises(RuntimeError, match="rank 2 did not join"):
            join(2 * SECOND)


def scene_ctrl_c_while_joining(rank, join, store):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store.set("process", str(os.getpid()))
        with pytest.raises(KeyboardInterrupt):
            join()
    elif rank == 1:
        store.wait(["0//cpu//anyrdma/group"])
        os.kill(int(store.get("process")), signal.SIGINT)


def scene_a_tcp_store_without_master_addr(rank, join, store):
    del os.environ["MASTER_ADDR"], os.environ["GLOO_SOCKET_IFNAME"]
    if rank == 0:
        tcp = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store.set("port", str(tcp.port))
    else:
        tcp = dist.TCPStore("127.0.0.1", int(store.get("port")))
    # Only the store can say where to listen.
    socket.gethostname = None
    dist.init_process_group("anyrdma", store=tcp, rank=rank, world_size=SIZE)
    dist.all_reduce(total := torch.ones(1))
    assert total == SIZE


def scene_disagreement(rank, join, store):
    join()
    with pytest.raises(RuntimeError, match=r"ranks \d and 2 disagree"):
        dist.all_reduce(torch.ones(1 + rank // 2))


def scene_each_is_the_root_of_a_last_broadcast(rank, join, store):
    def broadcast_and_leave():
        dist.broadcast(torch.ones(1), 1, pair)
        dist.destroy_process_group(pair)

    join()
    pair = dist.new_group([0, 1])
    if rank == 0:
        dist.broadcast(torch.ones(1), 0, pair)
        store.set("0", "")
        store.wait(["1"])
        with pytest.raises(dist.DistBackendError, match=r"group '1'.*ranks 0 and 1 disagree"):
            dist.destroy_process_group(pair)
    elif rank == 1:
        store.wait(["0"])
        with pytest.raises(dist.DistBackendError, match="ranks 0 and 1 disagree"):
            broadcast_and_leave()
        store.set("1", "")


def scene_exit_without_destroy(rank, join, store):
    join()
    if rank == 2:
        dist.send(torch.tensor(7), 0)
        dist.broadcast(torch.full((1 << 20,), 5), 2, async_op=True).get_future()
        return
    dist.broadcast(tensor := torch.zeros(1 << 20, dtype=torch.int64), 2)
    assert (tensor == 5).all()
    if rank == 0:
        dist.recv(last := torch.tensor(0), 2)
        assert last == 7
        with pytest.raises(RuntimeError, match="rank 2 has left"):
            dist.recv(last, 2)


def in_a_forked_process(function):
    """multiprocessing ends such a child without Python's own exit handlers."""
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    process.join()
    assert process.exitcode == 0


def scene_a_forked_process_sends_and_returns(rank, join, store):
    def child():
        join()
        if rank == 1:
            store.wait(["0", "2"])
            for source in 0, 2:
                dist.recv(tensor := torch.empty(16), source)
                assert (tensor == source).all()
        else:
            dist.send(torch.full((16,), 1.0 * rank), 1)

    in_a_forked_process(child)
    store.set(str(rank), "")


def scene_futures_after_a_fork(rank, join, store):
    def twice():
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        return future.then(lambda done: dist.all_reduce(done.value()[0]) or done.value()[0]).wait()

    def child():
        dist.destroy_process_group()
        fresh = dist.PrefixStore("child", store)
        dist.init_process_group("anyrdma", store=fresh, rank=rank, world_size=SIZE)
        assert twice() == SIZE * SIZE

    join()
    assert twice() == SIZE * SIZE
    # The child inherits a future that will never finish for it.
    if rank == 0:
        unfinished = dist.barrier(async_op=True).get_future()
    in_a_forked_process(child)
    unfinished.wait() if rank == 0 else dist.barrier()
    assert twice() == SIZE * SIZE


def scene_errors_name_global_ranks_and_the_group(rank, join, store):
    join()
    pair = dist.new_group([1, 2], timeout=FOR_EVER)
    if rank == 1:
        pair.set_timeout(SECOND / 4)
        with pytest.raises(RuntimeError, match="recv from rank 2 with tag 0 in group '1' timed"):
            dist.recv(torch.empty(1), 2, pair)
        with pytest.raises(RuntimeError, match=r"group '1'.*rank 2 did not call all_reduce"):
            dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()


def scene_destroy_and_start_again(rank, join, store):
    descriptors = os.listdir("/proc/self/fd")
    for _ in range(3):
        join()
        dist.all_reduce(total := torch.ones(1 << 16), group=dist.new_group())
        assert (total == SIZE).all()
        unanswered = dist.irecv(total, (rank + 1) % SIZE)
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match=r"destroyed|has left|cannot be reached"):
            unanswered.wait()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    assert os.listdir("/proc/self/fd") == descriptors


def play(scene, rank, folder):
    os.dup2(os.open(folder / f"{scene.__name__}-{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    signal.alarm(30)
    store = dist.FileStore(str(folder / f"{scene.__name__}.store"))

    def join(timeout=FOR_EVER):
        dist.init_process_group("anyrdma", store=store, rank=rank, world_size=SIZE, timeout=timeout)

    scene(rank, join, store)


def main(folder):
    # This comes with PyTorch's CUDA build, and would report as leaks the objects frozen below.
    sys.modules["triton"] = None
    # This loads PyTorch's compiler, which would import triton if it came first.
    import anyrdma.torch  # noqa: F401

    # Or each rank would spend seconds on collecting PyTorch as it exits.
    gc.freeze()
    statuses = {}
    for name in [name for name in globals() if name.startswith("scene_")]:
        children = []
        for rank in range(SIZE):
            if not (child := os.fork()):
                # It returns through the interpreter's own exit, which is under test.
                return play(globals()[name], rank, folder)
            children.append(child)
        statuses[name] = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]
    (folder / "statuses.json").write_text(json.dumps(statuses))
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]))
