"""Train a small model on several CPU processes, whose gradients travel over anyrdma.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torch_ddp.py

With the address of an RDMA interface in place of loopback, they travel over that device.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anyrdma.torch  # noqa: F401 (from 2.14 on, PyTorch does this itself)


def main() -> None:
    dist.init_process_group("anyrdma")
    model = DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())

    for step in range(41):
        inputs = torch.randn(64, 16)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.3f} over {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
