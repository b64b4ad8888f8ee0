cimport cython
from libc.stdint cimport uint32_t, uint64_t

from .operations cimport Operation

cdef object index

@cython.locals(start=uint64_t, count=uint64_t)
cpdef uint64_t length_within(str call, uint64_t size, offset, length)

@cython.final
cdef class RemoteMemoryRegion:
    cdef uint64_t _address, _length
    cdef uint32_t _rkey

    @cython.locals(part=RemoteMemoryRegion, start=uint64_t)
    cpdef sub_region(self, offset, length=*)

@cython.locals(region=RemoteMemoryRegion)
cpdef RemoteMemoryRegion check_remote(remote, uint64_t length)
cpdef Operation aimed_at(remote, Operation operation)
