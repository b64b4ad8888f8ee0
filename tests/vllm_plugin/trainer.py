"""A trainer under FSDP2, with a process for each rank. The test relays its calls to an engine."""

import tempfile
from multiprocessing.connection import wait

from engines import MODEL, PROCESSES


class _Client:
    """vLLM's ``VLLMWeightSyncClient``, over a pipe."""

    def __init__(self, pipe):
        self._pipe = pipe

    def _call(self, *call):
        self._pipe.send(("call", call))
        if error := self._pipe.recv():
            raise RuntimeError(error)

    def init_weight_transfer_engine(self, init_info):
        self._call("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self):
        self._call("start_weight_update")

    def update_weights(self, update_info):
        self._call("update_weights", {"update_info": update_info})

    def finish_weight_update(self):
        self._call("finish_weight_update")


def _run_rank(pipe, rank, ranks, folder):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    from anyrdma.vllm import AnyRdmaTrainerInitInfo

    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)
    original = [parameter.detach().clone() for parameter in model.parameters()]
    engine = WeightTransferTrainerFactory.trainer_init(
        AnyRdmaTrainerInitInfo(rank=rank), client=_Client(pipe), source=ModuleSource(model)
    )
    pipe.send(("done", None))

    def train(prompt):
        """Take a step, and return the tokens with which the model then goes on."""
        inputs = torch.tensor([[*prompt, *range(500, 506)]])
        model(inputs, labels=inputs).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        tokens = list(prompt)
        with torch.no_grad():
            for _ in range(6):
                tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(prompt) :]

    def restore():
        for parameter, value in zip(model.parameters(), original, strict=True):
            parameter.detach().copy_(value)

    while True:
        command, *arguments = pipe.recv()
        try:
            result = {"train": train, "restore": restore, "send": engine.send_weights}[command](
                *arguments
            )
        except RuntimeError as error:
            pipe.send(("failed", str(error)))
        else:
            pipe.send(("done", result))


class Trainer:
    def __init__(self, engine, ranks):
        self._engine = engine
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = PROCESSES.Pipe()
            arguments = theirs, rank, ranks, self._folder.name
            self._pipes.append(ours)
            self._processes.append(PROCESSES.Process(target=_run_rank, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()

    def _relay(self, version=None):
        """Return rank 0's result. If ranks fail, they must all have done so."""
        outcomes = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            for pipe in wait(waiting):
                kind, value = pipe.recv()
                if kind != "call":
                    outcomes[pipe] = kind, value
                    continue
                if version and value[0] == "update_weights":
                    value[1]["update_info"]["version"] = version
                try:
                    self._engine.call(*value)
                except RuntimeError as error:
                    pipe.send(str(error))
                else:
                    pipe.send(None)
        kind, value = outcomes[self._pipes[0]]
        assert {each for each, _ in outcomes.values()} == {kind}
        if kind == "failed":
            raise RuntimeError(value)
        return value

    def _command(self, *command, version=None):
        for pipe in self._pipes:
            pipe.send(command)
        return self._relay(version)

    def train_and_send(self, prompt):
        tokens = self._command("train", prompt)
        self._command("send")
        return tokens

    def send_while_asking_for(self, version):
        self._command("send", version=version)

    def restore_and_send(self):
        self._command("restore")
        self._command("send")

    def __enter__(self):
        self._relay()
        return self

    def __exit__(self, *exc_info):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()
