from ..running.pump cimport Pump

cdef class Dispatcher:
    cdef public object queue
    cdef readonly Pump pump
    cdef readonly object runtime, state
    cdef readonly bint is_open, failing, ended, completes_broken_reads, reads_need_remote_write
    cdef readonly Py_ssize_t send_depth, longest_message
    cdef object _loop
    cdef readonly dict expected
    cdef public Py_ssize_t busy_senders, waiting_senders
    cdef public bint poll_again
    cdef bint _dispatching
    cdef long long _next_id

    cdef _dispatch(self, completions)
