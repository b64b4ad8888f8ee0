cimport cython

cdef object LinkEvent, sched_yield, _MOST_MISSES
cdef int _POLLS_PER_FETCH

@cython.final
cdef class Poller:
    cdef object _fetch, _on_link_event, _timers
    cdef dict _sources, _listed, _sleepers
    cdef set _dormant
    cdef bint _needs_arming, _is_lingering
    cdef readonly long long pollers, polls

    cpdef watch(self, source)
    cpdef begin(self)
    cpdef end(self, bint may_linger)
    cdef bint _can_linger(self)
    cdef bint is_listed(self, source)
    cdef note_sleepers(self, source, change)
    cpdef look(self, source)
    cpdef bint poll(self)
    cpdef spin(self, int polls, source)
    cdef bint reap_soon(self, int polls, source)
    cdef bint _take_news(self)
    cpdef bint reap_listed(self)
    cdef bint _reap_one(self, source)
    cdef _settle(self, source)
    cdef _settle_all(self)
