cimport cython
from libc.stdint cimport int64_t

from .._model.operations cimport Operation
from .framer cimport Framer
from .memory cimport SoftDomain

cdef int64_t LAST, MAX_CONFIRMATIONS, MAX_TAGGED, MAX_UNTAGGED, MESSAGE_COST, U32
cdef int64_t TAGGED_OVERHEAD, UNTAGGED_OVERHEAD

@cython.final
cdef class CompletionQueue:
    cdef public list entries
    cdef public int64_t send_slots, receive_slots

@cython.final
cdef class Requester:
    cdef SoftDomain _domain
    cdef Framer _framer
    cdef CompletionQueue _completions
    cdef bint _extended, _long_frames
    cdef readonly object waiting, in_flight
    cdef readonly int64_t offset, serial, send_number
    # The peer supplies these two, so they stay Python's integers.
    cdef public object credit, _settled
    cdef object _due
    cdef int64_t _read_depth, _request_number, _response_offset, _reads, _confirmations
    cdef int64_t _answered, _unsignalled_slots

    cdef bint can_confirm(self)
    cdef confirm(self)
    @cython.locals(operation=Operation, signalled=bint, done=bint, fetches=Py_ssize_t)
    cpdef bint emit(self, bint only_one)
    cdef bint _frame_inline(self, header, payload)
    @cython.locals(address=object)
    cdef bint _emit_write(self, Operation operation)
    cdef bint _emit_send(self, Operation operation)
    cdef bint _emit_fetch(self, Operation operation)
    cdef _request_read(self, segments, length, address, rkey)
    cpdef on_read_response(self, stag, offset, count, data, last)
    cdef _finish_response(self)
    cpdef settle(self, serial)
