cimport cython

from .._core.connections.dispatching cimport Dispatcher
from .._core.connections.queues cimport Reservation
from .byte_queue cimport ByteQueue, joined
from .protocol cimport StreamProtocol

cdef int DATA, NO_ROOM
cdef long long _LEAST_QUEUE, _MOST_QUEUE, _SHORT_MESSAGE

@cython.final
cdef class Sender:
    cdef Dispatcher _qp
    cdef object _long_sends
    cdef StreamProtocol _protocol
    cdef readonly Reservation _sends
    cdef ByteQueue _unsent
    cdef long long _inline, _short_share, _share
    cdef bint _push_is_due

    cdef long long _queue_size(self)
    cpdef long long queue_room(self)
    @cython.locals(size="long long")
    cpdef long long write(self, data, long long done=*)
    cdef _post_part(self, data, long long start, long long size)
    cpdef long long enqueue(self, data, long long done=*)
    @cython.locals(size="long long", wanted="long long", control=bint)
    cpdef flush(self, bint push=*)
    cdef long long _room_for(self, long long length)
    cdef _post(self, header, pieces, long long length)
