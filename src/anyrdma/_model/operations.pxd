cimport cython
from libc.stdint cimport uint32_t, uint64_t

@cython.final
cdef class Segment:
    cdef readonly uint64_t address
    cdef readonly Py_ssize_t length
    cdef readonly uint32_t lkey

@cython.locals(segment=Segment)
cpdef Segment new_segment(uint64_t address, Py_ssize_t length, uint32_t lkey)

@cython.final
cdef class Operation:
    cdef readonly int opcode
    cdef readonly tuple several
    cdef readonly Py_ssize_t length, count
    cdef readonly uint64_t address, remote_address
    cdef readonly uint32_t lkey, rkey
    cdef public uint64_t operand, swap
    cdef readonly object columns

    cpdef Py_ssize_t elements(self)
    cpdef Operation with_segments(self, tuple segments)
    cpdef Operation page(self, Py_ssize_t position)
    cpdef Operation pages(self, Py_ssize_t start, Py_ssize_t end)

@cython.locals(operation=Operation)
cpdef Operation simple_operation(int opcode, uint64_t address, Py_ssize_t length, uint32_t lkey)
@cython.locals(segment=Segment)
cpdef Operation new_operation(int opcode, tuple segments, uint64_t remote_address=*, uint32_t rkey=*)
cpdef Operation paged(Operation first, addresses, remote_addresses)
