cimport cython

from .requester cimport Requester
from .responder cimport Responder

cdef int KIND_MASK, LAST, READ_REQUEST, READ_RESPONSE, SEND, SEND_IMMEDIATE, TAGGED, WRITE
cdef Py_ssize_t _COLLECT_LIMIT, _SHORTEST_PLACED, _TAGGED_SIZE, _UNTAGGED_SIZE

@cython.final
cdef class Deframer:
    cdef Requester _requester
    cdef Responder _responder
    cdef bint _crc, _extended, _long_frames
    cdef readonly bint heard
    cdef readonly Py_ssize_t missing
    cdef Py_ssize_t _trailer, _piece_size
    # The offset is the peer's, and may pass 64 bits as it advances.
    cdef object _payloads, _response_number, _collected, _open, _offset

    cpdef window(self)
    cpdef advance(self, Py_ssize_t count, data=*)
    cdef _place(self, int kind, key, offset, Py_ssize_t count, data, int last, immediate)
    @cython.locals(at=Py_ssize_t, length=Py_ssize_t, count=Py_ssize_t, control=int)
    cpdef feed(self, data)
    cdef _on_control(self, int kind, number, body)
