"""One module for each parser. See ``fuzz/run.py``."""
