"""One all-reduce and one DDP step between two ranks, which meet at MASTER_ADDR."""

import json
import os
import subprocess
import sys

import torch
import torch._dynamo  # DDP imports this late, and both ranks would pay for it.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anyrdma.torch  # noqa: F401

child = os.fork()
rank = 0 if child else 1
dist.init_process_group("anyrdma", f"file://{sys.argv[1]}", rank=rank, world_size=2)

dist.all_reduce(total := torch.arange(1 << 18) * (1 + rank))
assert torch.equal(total, torch.arange(1 << 18) * 3)

model = DistributedDataParallel(layer := torch.nn.Linear(256, 256, bias=False))
before = layer.weight.detach().clone()
model(torch.full((256,), 1.0 + rank)).sum().backward()
torch.optim.SGD(model.parameters(), lr=1).step()
torch.testing.assert_close(layer.weight.detach(), before - 1.5)

if child:
    pairs = json.loads(subprocess.check_output(["rdma", "--json", "resource", "show", "qp"]))
    print(*{pair["ifname"] for pair in pairs if pair["type"] == "RC"})
dist.barrier()
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
