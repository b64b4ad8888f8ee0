cimport cython

from ..._util.signals cimport Signal
from ..memory.regions cimport Sliceable
from .dispatching cimport Dispatcher
from .plans cimport Plan, plan_work
from .queues cimport Queue
from .steps cimport Step

cdef int _PROMPT_POLLS
cdef object _plain_completion

@cython.final
cdef class Run:
    cdef readonly WorkQueue owner
    cdef readonly Plan plan
    cdef list steps
    cdef readonly bint eager, done, failed
    cdef readonly Py_ssize_t posted, completed
    cdef readonly Signal signal
    cdef public object waiters
    cdef long long _received
    cdef object _last

    cpdef bint is_posted(self)

@cython.final
cdef class WorkQueue:
    cdef readonly Dispatcher qp
    cdef readonly object backlog
    cdef Queue queue
    cdef readonly bint receives, ended_by_close
    cdef dict _paused
    cdef readonly dict unfinished

    @cython.locals(region=Sliceable)
    cdef Run start(self, Plan plan, bint eager)
    @cython.locals(run=Run, step=Step)
    cpdef advance(self)
    @cython.locals(step=Step)
    cdef bint _may_overrun(self, Run run)
    @cython.locals(step=Step)
    cdef bint _post_next(self, Run run)
    cdef resume(self, Run run)
    cpdef cut_short(self, Run run)
    @cython.locals(region=Sliceable)
    cdef finish(self, Run run, bint failed)

@cython.final
cdef class WorkQueues:
    cdef Dispatcher _qp
    cdef readonly WorkQueue sends, receives
    cdef bint _has_inbox

    cdef WorkQueue _queue_for(self, Plan plan)
