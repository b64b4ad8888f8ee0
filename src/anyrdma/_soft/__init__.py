"""The ``soft`` provider: iWARP in user space, over ordinary TCP."""
