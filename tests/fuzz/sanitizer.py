"""Fails unless AddressSanitizer watches the compiled modules. `nox -s fuzz -- asan` runs it.

A fuzzer whose sanitizer is off finds nothing either, and looks just the same.
"""

import subprocess
import sys

# A method reads its object's fields, which this has just told the sanitizer are out of bounds.
MISTAKE = """
import ctypes

from anyrdma._util.signals import Signal

signal = Signal()
fields = id(signal) + object.__basicsize__
size = Signal.__basicsize__ - object.__basicsize__
ctypes.CDLL(None).__asan_poison_memory_region(ctypes.c_void_p(fields), ctypes.c_size_t(size))
signal.notify()
"""

report = subprocess.run([sys.executable, "-c", MISTAKE], capture_output=True, text=True).stderr
if "AddressSanitizer: use-after-poison" not in report:
    sys.exit(f"AddressSanitizer missed a bad read in compiled code.\n{report}")
print("AddressSanitizer caught a deliberate bad read in compiled code.")
