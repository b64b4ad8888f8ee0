import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session", autouse=True)
def generated(tmp_path_factory):
    """The folder, on the import path, of the code that grpcio-tools makes of interop.proto."""
    from grpc_tools import protoc

    folder = tmp_path_factory.mktemp("generated")
    outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
    assert protoc.main(["protoc", f"-I{HERE}", *outputs, "interop.proto"]) == 0
    sys.path.append(str(folder))
    yield folder
    sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def grpcio(generated):
    """A function that calls a method of grpcio_peer.Peer, in another process."""
    path = os.pathsep.join([str(HERE.parents[1]), str(generated)])
    with subprocess.Popen(
        [sys.executable, "-m", "grpc_adapter.interop.grpcio_peer"],
        env=os.environ | {"PYTHONPATH": path, "PYTHONOPTIMIZE": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def exchange(command):
            print(json.dumps(command), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        async def call(*command):
            answer = await anyio.to_thread.run_sync(exchange, command)
            assert "failure" not in answer, answer["failure"]
            return answer["result"]

        yield call
        process.kill()
