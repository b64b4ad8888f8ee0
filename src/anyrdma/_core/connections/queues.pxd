cimport cython

from .dispatching cimport Dispatcher
from .steps cimport Step

cdef class Queue:
    cdef Dispatcher _qp
    cdef object _signalled
    cdef readonly Py_ssize_t depth, free
    cdef public object on_room
    cdef Py_ssize_t _unsignalled

    cdef expect(self, wr_id, Py_ssize_t count, handler)
    cdef post_step(self, Step step, handler)
    cdef _post_step(self, Step step)
    cdef _complete(self, completion)

cdef class ReceiveQueue(Queue):
    cdef _post_step(self, Step step)

cdef class Reservation(Queue):
    cdef Py_ssize_t _most_unsignalled
    cdef bint _quiet, _starts_unarmed, _waiting

    cdef expect(self, wr_id, Py_ssize_t count, handler)
    cdef _complete(self, completion)
    cdef _set_waiting(self, bint waiting)
    cdef _post_step(self, Step step)
    cpdef bint seek_room(self)
    cpdef post(self, operation, handler=*)
    cpdef send_inline(self, header, payload, handler=*)
    cdef _count_one(self, handler)
