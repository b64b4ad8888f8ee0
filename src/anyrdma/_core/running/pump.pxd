cimport cython

from ..._util.signals cimport Signal
from .polling cimport Poller

cdef int _BUSY_CHECKPOINT, _LONGEST_BACKOFF, _LONGEST_SPIN, _POLLS_PER_CHECKPOINT

@cython.final
cdef class Pump:
    cdef readonly Poller poller
    cdef readonly object sleepers
    cdef object _loop, _shut_gate, _open_gate, _clock
    cdef Py_ssize_t _attendants, _spins_to_skip, _backoff
    cdef double _spin, _quickest_checkpoint
    cdef bint _joined, _stopped, _inherited, _spinning, _gate_is_shut

    cpdef bint poll_briefly(self, source)
    cdef bint _may_spin(self)
    cdef _set_gate(self, bint shut)
    cdef _attend(self, source)
    cdef _leave(self)
