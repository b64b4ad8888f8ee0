from libc.errno cimport errno
from libc.stdint cimport uintptr_t

ctypedef int (*function)(uintptr_t, uintptr_t, uintptr_t) noexcept

cdef inline int call(uintptr_t address, uintptr_t first, uintptr_t second, uintptr_t third) noexcept:
    return (<function>address)(first, second, third)

cdef inline int last_errno() noexcept:
    return errno
