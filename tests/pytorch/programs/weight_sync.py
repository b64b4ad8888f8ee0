"""A real model trains under FSDP2 in fp32, while replicas pull it in bf16 and some processes fail.

Its arguments are the model's folder and an empty one. All fork from one import of PyTorch. What a
replica holds is compared, by SHA-256, with what PyTorch's own gather gives in the trainer.
"""

import gc
import hashlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import anyio
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from anyrdma import weights

HOST, TRAINERS, TP, LAST = "127.0.0.1", 2, 3, 3
FOLDER, SCRATCH = map(Path, sys.argv[1:])
#: The dimension in which tensor parallelism cuts each kind of layer. The others stay whole.
CUTS = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], 0)
CUTS |= {"o_proj": 1, "down_proj": 1}

model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
SHAPES = {name: tensor.shape for name, tensor in model.state_dict().items()}
context = multiprocessing.get_context("fork")
ports = context.Array("i", TRAINERS + TP)
#: The trainer's ranks, the first replica's and the parent meet at each stage.
stage = context.Barrier(TRAINERS + TP + 1, timeout=150)
is_over = context.Event()


def cut_of(name):
    return CUTS.get(name.split(".")[-2])


def digest(tensor):
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).hexdigest()


def record(version):
    digests = {}
    for name, tensor in model.named_parameters():
        whole, dim = tensor.detach().bfloat16().full_tensor(), cut_of(name)
        if dist.get_rank() == 0:
            digests[name] = (
                [digest(whole)] * TP if dim is None else [*map(digest, whole.chunk(TP, dim))]
            )
    if digests:
        (SCRATCH / f"{version}.json").write_text(json.dumps(digests))


def digests_of(version):
    return json.loads((SCRATCH / f"{version}.json").read_text())


def verify(parts, version, rank):
    for name, digests in digests_of(version).items():
        assert digest(parts[name]) == digests[rank], f"{name} is not of version {version}"
    assert torch.equal(parts["lm_head.weight"], parts["model.embed_tokens.weight"])


def join(name, rank, size):
    dist.init_process_group("gloo", f"file://{SCRATCH}/{name}", rank=rank, world_size=size)
    return init_device_mesh("cpu", (size,))


def subscribe(ports):
    return weights.open_blocking_subscriber([(HOST, port) for port in ports])


def signal_self(number):
    os.kill(os.getpid(), number)


def die_after_copies(count):
    copy, left = torch.Tensor.copy_, iter(range(count))

    def copy_or_die(target, source):
        if next(left, None) is None:
            signal_self(signal.SIGKILL)
        return copy(target, source)

    torch.Tensor.copy_ = copy_or_die


def trainer(rank):
    mesh = join("trainer", rank, TRAINERS)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.arange(4)[None] + 100 * rank
    with weights.open_blocking_publisher(HOST) as publisher:
        ports[rank] = publisher.port
        stage.wait()
        for version in range(1, LAST + 1):
            record(version)
            publisher.publish(model.state_dict(), version, dtype=torch.bfloat16)
            assert len(publisher.statistics().publications) <= 2
            # The gradients of one batch serve for each step, which saves most of the test's time.
            if version == 1:
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            stage.wait()
        if rank == 1:
            die_after_copies(100)
        publisher.publish(model.state_dict(), LAST + 1, dtype=torch.bfloat16)
        is_over.wait()


def replica(rank):
    """A rank of PyTorch's own tensor parallelism, which has each version, and offers the last."""
    styles = ColwiseParallel, RowwiseParallel
    plan = {f"model.layers.*.*.{kind}": styles[dim]() for kind, dim in CUTS.items()}
    parallelize_module(model.bfloat16(), join("replica", rank, TP), plan, src_data_rank=None)
    own = model.state_dict()
    parts = {name: each if cut_of(name) is None else each.to_local() for name, each in own.items()}
    for part in parts.values():
        part.zero_()
    with weights.open_blocking_publisher(HOST) as publisher:
        ports[TRAINERS + rank] = publisher.port
        stage.wait()
        with subscribe(ports[:TRAINERS]) as subscriber:
            for version in range(1, LAST + 1):
                assert subscriber.pull_into(own, newer_than=version - 1) == version
                verify(parts, version, rank)
                if version == LAST:
                    publisher.publish(own, version, snapshot=False)
                stage.wait()
            kept = sum(parts[name].nbytes for name in digests_of(LAST))
            assert subscriber.statistics().bytes_read == LAST * kept
            with pytest.raises(anyio.BrokenResourceError, match=r"of 'model\.embed_tokens"):
                subscriber.pull_into(own, newer_than=LAST)
            verify(parts, LAST, rank)
        is_over.wait()


def pull_fused(sources, rank, progress=None):
    """Pull as a rank of an inference engine, which fuses Q, K and V and knows no DTensor."""
    shards = {}
    for name, shape in SHAPES.items():
        size, offset = list(shape), [0] * len(shape)
        if (dim := cut_of(name)) is not None:
            size[dim] //= TP
            offset[dim] = rank * size[dim]
        shards[name] = weights.Shard(torch.empty(size, dtype=torch.bfloat16), shape, offset)
    shards["lm_head.weight"] = shards["model.embed_tokens.weight"]
    for name in filter(lambda name: "q_proj" in name, SHAPES):
        three = [shards[name.replace("q_proj", f"{kind}_proj")] for kind in "qkv"]
        fused = torch.cat([shard.local for shard in three])
        for shard, view in zip(three, fused.split([len(s.local) for s in three]), strict=True):
            shard.local = view
    with subscribe(sources) as subscriber:
        version = subscriber.pull_into(shards, progress=progress)
    verify({name: shard.local for name, shard in shards.items()}, version, rank)
    return version


def unlucky(number):
    signals = [number]
    version = pull_fused(ports[:], 1, lambda _: signals and signal_self(signals.pop()))
    assert version == LAST


def late():
    assert pull_fused(ports[:], 2) >= 2


def cold():
    assert pull_fused(ports[TRAINERS:], 0) == LAST
    mapped = load_file(FOLDER / "model.safetensors")
    assert "lm_head.weight" not in mapped
    with weights.open_blocking_publisher(HOST) as publisher:
        publisher.publish(mapped, 1, snapshot=False)
        assert pull_fused([publisher.port], 1) == 1


def start(role, *arguments):
    def run():
        signal.alarm(180)  # Nothing else would end a process that hangs.
        try:
            role(*arguments)
        except BaseException:
            stage.abort()
            raise

    (process := context.Process(target=run)).start()
    return process


def status_of(process):
    process.join()
    return process.exitcode


def main():
    trainers = [start(trainer, rank) for rank in range(TRAINERS)]
    replicas = [start(replica, rank) for rank in range(TP)]
    stage.wait()
    killed, frozen = start(unlucky, signal.SIGKILL), start(unlucky, signal.SIGSTOP)
    assert status_of(killed) == -signal.SIGKILL
    assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
    stage.wait()
    stage.wait()
    assert status_of(start(late)) == 0
    stage.wait()
    assert status_of(trainers.pop()) == -signal.SIGKILL
    os.kill(frozen.pid, signal.SIGCONT)
    assert [status_of(frozen), status_of(start(cold))] == [0, 0]
    is_over.set()
    assert list(map(status_of, trainers + replicas)) == [0] * (1 + TP)
    # Or a mixture of versions could pass for one.
    versions = [digests_of(version) for version in range(1, LAST + 1)]
    for name in filter(lambda name: cut_of(name) is not None, SHAPES):
        assert len({digest for each in versions for digest in each[name]}) == LAST * TP


gc.freeze()
try:
    main()
finally:
    for child in multiprocessing.active_children():
        child.kill()
