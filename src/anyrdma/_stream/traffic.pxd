from .._core.connections.dispatching cimport Dispatcher
from .._util.signals cimport Signal
from .protocol cimport StreamProtocol
from .sender cimport Sender

cdef class Guard:
    cdef str _action
    cdef bint _taken

cdef class Traffic:
    cdef readonly Dispatcher qp
    cdef readonly object sending
    cdef readonly StreamProtocol protocol
    cdef public Sender sender
    cdef public object receiver
    cdef public bint closed, has_reported, input_ended, is_credit_due, output_ended
    cdef Signal _readable, _writable
    cdef object _receiving, _loop

    cdef _watch_for_credit(self)
    cdef _after_read(self)
    cdef _send_what_is_due(self)

