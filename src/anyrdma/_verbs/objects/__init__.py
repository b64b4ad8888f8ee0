"""Typed, synchronous wrappers of the objects of libibverbs and librdmacm."""
