"""Tensors as other libraries present them, so that most tests need none of those libraries."""

import ctypes

import numpy

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CPU, CUDA, ROCM = 1, 2, 10
BFLOAT = 4


class Tensor:
    """Offers an array through DLPack alone, perhaps as another type or on another device."""

    def __init__(self, array, *, device=CPU, code=None):
        self.array, self._device, self._code = array, device, code

    def __dlpack_device__(self):
        return self._device, int(self._device == CUDA)

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        # JAX takes -1, which stands for no stream, to be the address of one.
        assert stream is None or (self._device != CPU and stream > 0)
        # Before version 2.1, NumPy takes neither argument.
        arguments = {"max_version": max_version, "copy": copy} if max_version else {}
        capsule = self.array.__dlpack__(**arguments)
        name, offset = (b"dltensor_versioned", 32) if max_version else (b"dltensor", 0)
        tensor = _pointer_of(capsule, name) + offset
        ctypes.c_int32.from_address(tensor + 8).value = self._device
        if self._code is not None:
            ctypes.c_uint8.from_address(tensor + 20).value = self._code
        return capsule


class OldTensor(Tensor):
    """From before version 1 of DLPack."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class ImmutableTensor(OldTensor):
    """As TensorFlow's and Arrow's, it can be indexed but not assigned to."""

    def __getitem__(self, index):
        return self.array[index]


class JaxArray(ImmutableTensor):
    __module__ = "jaxlib._jax"

    def __setitem__(self, index, value):
        raise TypeError("JAX arrays are immutable")


class NumPyLookalike(Tensor):
    """It describes itself as NumPy does, but is no buffer."""

    def __init__(self, array):
        super().__init__(array)
        self.dtype, self.__array_interface__ = array.dtype, array.__array_interface__


class Parameter(Tensor):
    requires_grad = True

    def __dlpack__(self, **arguments):
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")

    def detach(self):
        return Tensor(self.array)


class CudaArray:
    """Offers an array through ``__cuda_array_interface__`` alone, as Numba does."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3}


def bfloat16(shape):
    return Tensor(numpy.zeros(shape, "u2"), code=BFLOAT)
