"""Send a frame with locked memory for both sides, the sender alone and neither. Print its path."""

import asyncio
import os
import re
import resource
import sys
from pathlib import Path

from distributed.comm import connect, listen
from distributed.protocol import to_serialize

from anyrdma import RdmaStream

MIB = 1 << 20
streamed = []
send = RdmaStream.send


def counting(self, item):
    streamed.append(len(item))
    return send(self, item)


def leave_room(size):
    found = re.findall(r"Vm(?:Pin|Lck):\s*(\d+)", Path("/proc/self/status").read_text())
    limit = 1024 * max(map(int, found)) + size
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))


async def main(host):
    leave_room(64 * MIB)
    accepted = asyncio.Queue()
    async with listen(f"rdma://{host}", accepted.put) as listener:
        client, server = await connect(listener.contact_address, 120), await accepted.get()
    for room in 64 * MIB, 3 * MIB // 2, MIB // 2:
        leave_room(room)
        streamed.clear()
        data = os.urandom(MIB)
        _, arrived = await asyncio.gather(client.write(to_serialize(data)), server.read())
        assert arrived == data
        print("stream" if sum(streamed) > MIB else "READ")
    await client.close()
    await server.close()


RdmaStream.send = counting
for host in sys.argv[1:]:
    asyncio.run(main(host))
