"""Check a two-worker cluster's results against local ones, and print how it was connected."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import dask
import dask.array
import dask.dataframe
import numpy
import pandas
from distributed import Client, LocalCluster, wait

#: The lab's CPU is emulated, and its processes share it.
PATIENT = {
    "distributed.comm.timeouts.connect": "300s",
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


def open_comms(dask_worker):
    comms = [comm for pool in dask_worker.rpc.available.values() for comm in pool]
    return [(comm.peer_address, comm.extra_info["provider"]) for comm in comms]


def compute(client):
    # Each chunk has 512 KiB, so it moves by READ.
    lazy = dask.array.random.default_rng(1).random((768, 768), chunks=256)
    local = lazy.compute(scheduler="sync")
    array = lazy.persist()
    assert numpy.array_equal((array + array.T).compute(), local + local.T)

    table = pandas.DataFrame({"key": numpy.arange(20_000) * 7919 % 97, "value": range(20_000)})
    shuffled = dask.dataframe.from_pandas(table, npartitions=4).shuffle("key", shuffle_method="p2p")
    parts = dask.compute(*shuffled.to_delayed())
    assert sum(part["key"].nunique() for part in parts) == 97
    assert pandas.concat(parts).sort_index().equals(table)

    workers = client.run(os.getpid)
    comms = [comm for comms in client.run(open_comms).values() for comm in comms]
    assert workers.keys() & {address for address, _ in comms}, "the workers never talked"

    wait(array)
    victim = next(address for address, keys in client.has_what().items() if keys)
    os.kill(workers[victim], signal.SIGKILL)
    assert numpy.array_equal((array - array.T).compute(), local - local.T)
    assert victim not in client.nthreads()
    return {
        "schemes": sorted({address.partition(":")[0] for address, _ in comms}),
        "providers": sorted({provider for _, provider in comms}),
    }


def main(mode, where):
    with dask.config.set(PATIENT), ExitStack() as stack:
        if mode == "local":
            where = stack.enter_context(
                LocalCluster(
                    protocol="rdma",
                    host=where,
                    n_workers=2,
                    threads_per_worker=1,
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                )
            )
        client = stack.enter_context(Client(where))
        client.wait_for_workers(2)
        print(json.dumps(compute(client)))


if __name__ == "__main__":
    main(*sys.argv[1:])
