cimport cython

cdef int CLOSE, CLOSE_ACK, CREDIT, DATA, EOF, HEADER_SIZE, HELLO, KIND_BITS, KIND_MASK, SHRINK, VERSION
cdef object _pack, _unpack

@cython.final
cdef class StreamProtocol:
    cdef public long long slots, window, capacity, unsent, buffered, total_read, total_sent
    cdef readonly bint closing, eof_received, eof_sent, greeted, needs_flush, peer_closed
    cdef long long _own_window, _peer_slots, _peer_window, _first_capacity, _window_threshold
    cdef long long _circulating, _owed_slots, _owed_window, _last_data, _messages_sent, _use_slots_until
    cdef int _latest_scale, _owed_scale
    cdef bint _close_acknowledged, _close_sent
    cdef readonly list _capacity_changes
    cdef list _controls, _endings

    cpdef long long sendable(self)
    cpdef defer(self, long long length)
    cpdef long long deferred_sendable(self)
    cpdef bint should_coalesce(self)
    cpdef bint wants_control(self)
    cpdef bytes header(self, int kind, long long length)
    cdef _update_capacity(self)
    @cython.locals(version=int, scale_and_kind=int, slots="long long", window="long long")
    cpdef long long receive(self, message, long long size)
    cdef _check_kind(self, int version, int kind)
    @cython.locals(capacity=object)
    cdef _note_scale(self, int scale)
    cdef _receive_control(self, int kind, long long length)
    cpdef release_slot(self, int scale)
    cpdef bint is_behind(self)
    cpdef note_read(self, long long count)
