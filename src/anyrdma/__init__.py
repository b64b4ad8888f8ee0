"""RDMA for Python with structured concurrency."""
