cimport cython

from .._model.operations cimport Operation, Segment
from .deframer cimport Deframer
from .framer cimport Framer
from .memory cimport SoftDomain
from .requester cimport CompletionQueue, Requester
from .responder cimport Responder

cdef Py_ssize_t CREDIT_LIMIT, CREDIT_STEP, _BATCHES_PER_TURN, _READ_SIZE, _READS_PER_TURN

@cython.final
cdef class SoftQueuePair:
    cdef readonly object capabilities, shape, _socket
    cdef readonly bint started, _stalled
    cdef readonly Framer _framer
    cdef readonly Requester _requester
    cdef readonly Responder _responder
    cdef Deframer _deframer
    cdef SoftDomain _domain
    cdef CompletionQueue _completions
    cdef object _owner, _scratch, _whole_scratch, _failure, _send_error
    cdef Py_ssize_t _send_room, _receive_room
    cdef bint _extended, _may_read_pages, _ended, _awaiting_peer, _requests_first

    @cython.locals(operation=Operation, wr_id="long long", first_wr_id="long long")
    cpdef post_chain(self, chain, interim=*)
    cdef bint _may_share_a_request(self, Operation operation)
    cdef _check(self, Operation operation)
    cpdef _submit(self, chain, Py_ssize_t count)
    @cython.locals(segment=Segment)
    cpdef post_receive(self, wr_id, tuple segments)
    cpdef poll(self)
    @cython.locals(count=Py_ssize_t)
    cdef bint _read(self)
    cpdef transmit(self)
    cdef _fill(self)
    cdef _fill_interleaved(self)
    cdef bint _send(self)
