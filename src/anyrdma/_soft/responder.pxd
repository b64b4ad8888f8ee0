cimport cython
from libc.stdint cimport int64_t

from .framer cimport Framer
from .memory cimport SoftDomain
from .requester cimport CompletionQueue

cdef int64_t EARLY_LIMIT, MESSAGE_COST, U32

@cython.final
cdef class Responder:
    cdef SoftDomain _domain
    cdef Framer _framer
    cdef CompletionQueue _completions
    cdef bint _extended, _long_frames
    cdef readonly object receives, early, responses, refusal
    cdef readonly int64_t owed, offset
    cdef int64_t _read_depth, _serial, _held, _send_number, _send_offset
    cdef int64_t _request_number, _response_number, _reads

    cpdef on_write(self, rkey, address, count, data, last)
    cpdef on_send(self, int64_t number, int64_t offset, int64_t count, data, bint last, immediate, written=*)
    cdef _complete(self, status, length, immediate, is_write)
    cdef _admit(self, number, bint counts)
    cdef bint _is_next(self)
    cpdef bint emit(self)
    @cython.locals(offset=object, size=object)
    cdef bint _emit_read(self, read)
    cpdef acknowledge(self)
