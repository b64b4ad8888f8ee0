cimport cython

from .._core.connections.queues cimport Reservation
from .._model.operations cimport Segment, simple_operation
from .pool cimport BufferPool, MessageBuffer

cdef int DATA_OFFSET, HEADER_SIZE, SEND

@cython.final
cdef class SendRing:
    cdef Reservation _sends
    cdef BufferPool _pool
    cdef MessageBuffer _current, _full
    cdef object _in_flight
    cdef long long _offset, _room

    @cython.locals(whole=Segment)
    cpdef post(self, header, pieces)
    cpdef next_handler(self)

@cython.final
cdef class InlineSends:
    cdef Reservation _sends
    cdef long long _longest, _unsignalled_bytes, _signals
