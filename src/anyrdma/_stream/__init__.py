"""Byte streams over reliable connections."""
