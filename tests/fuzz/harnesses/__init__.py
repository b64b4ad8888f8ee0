"""One module for each parser. See ``tests/fuzz/run.py``."""
