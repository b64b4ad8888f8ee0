"""A GPU, as memory/libcuda.c plays it. Its memory is really the host's."""

import ctypes
import mmap
import os
import shutil
import subprocess
import threading
from pathlib import Path

import numpy
import pytest
from stand_in_tensors import CUDA, CudaArray, Tensor

from anyrdma._core.memory import cuda
from anyrdma._util import cuda as driver

PAGE = mmap.PAGESIZE


class Gpu:
    """Its attributes are the variables of libcuda.c."""

    def __init__(self, path):
        vars(self).update(library=ctypes.CDLL(path), memory=mmap.mmap(-1, 4 * PAGE))
        vars(self).update(_thread=threading.local())
        self.base, self.size = self.array(0, 1).ctypes.data, 4 * PAGE

    def array(self, start, length):
        return numpy.frombuffer(self.memory, "u1", length, start)

    def _variable(self, name):
        kind = ctypes.c_uint64 if name.endswith(("base", "size")) else ctypes.c_int
        return kind.in_dll(self.library, name)

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value

    def current_stream(self):
        return getattr(self._thread, "stream", 1)

    def launch(self, array, value, stream=5):
        """Queue a kernel that fills ``array``, on a stream that becomes this thread's current one.

        Return a function that runs the kernel.
        """
        self._thread.stream = stream
        queued, finished = (
            (ctypes.c_int * 8).in_dll(self.library, name) for name in ("queued", "finished")
        )
        queued[stream] += 1

        def run():
            array[:] = value
            finished[stream] += 1

        return run


class StreamedTensor(Tensor):
    """It makes its consumer's stream wait for the current one, as DLPack requires."""

    def __init__(self, gpu, array):
        super().__init__(array, device=CUDA)
        self._gpu = gpu

    def __dlpack__(self, *, stream=None, **arguments):
        own = ctypes.c_size_t(self._gpu.current_stream())
        self._gpu.library.wait_for_stream(ctypes.c_void_p(stream), own)
        return super().__dlpack__(stream=stream, **arguments)


class StreamedArray(CudaArray):
    """Its interface names the current stream, as CuPy's does."""

    def __init__(self, gpu, array):
        self.array, self._gpu = array, gpu

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__array_interface__, "stream": self._gpu.current_stream()}


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("cuda") / "libcuda.so.1"
    source = Path(__file__).parent / "memory" / "libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture
def gpu(libcuda, tmp_path, monkeypatch):
    # Each copy of the file has variables of its own.
    path = shutil.copy(libcuda, tmp_path)
    monkeypatch.setattr(driver, "LIBRARY", path)
    monkeypatch.setattr(cuda, "PEER_MEMORY_MODULE", tmp_path / "nvidia_peermem")
    driver.driver.cache_clear()
    gpu = Gpu(path)
    yield gpu
    driver.driver.cache_clear()
    assert (gpu.retained, gpu.pushed, gpu.handles) == (0, 0, 0)
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not [link for link in links if "dma-buf" in link]
