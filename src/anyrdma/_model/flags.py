"""Access rights and capabilities."""

import enum


class Access(enum.Flag):
    """What may be done to a memory region, besides reading it locally."""

    # The values are those of enum ibv_access_flags.
    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8


class Capability(enum.Flag):
    """Operations that some transports lack. Kernel iWARP has neither."""

    IMMEDIATE = 1
    ATOMIC = 2
