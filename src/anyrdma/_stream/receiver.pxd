cimport cython

from .._core.connections.dispatching cimport Dispatcher
from .byte_queue cimport ByteQueue
from .pool cimport BufferPool, MessageBuffer
from .protocol cimport StreamProtocol

cdef Py_ssize_t HEADER_SIZE, _LONG_CHUNK

@cython.final
cdef class Receiver:
    cdef Dispatcher _qp
    cdef BufferPool _pool
    cdef object _handler
    cdef StreamProtocol _protocol
    cdef ByteQueue _copied
    cdef list _posted, _held
    cdef Py_ssize_t _copy_limit, _most_held, _full_messages
    cdef bint _asked_to_shrink

    @cython.locals(slot=MessageBuffer)
    cpdef long long take_message(self, long long size)
    cdef _note_long_message(self, long long length)
    cdef _recycle(self, MessageBuffer slot)
    cdef _post(self, MessageBuffer slot)
    @cython.locals(pieces=list, emptied=list)
    cpdef bytes read(self, most)
    cdef tuple _take(self, Py_ssize_t most, Py_ssize_t enough)
    cdef _finish_read(self, long long count, list emptied)
