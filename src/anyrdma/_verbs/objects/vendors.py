"""Where each vendor's driver departs from the verbs, or says less than we need to know.

This is the only module that knows one device from another. Others ask for a habit by its name.
What holds for all of iWARP is not here, and nor is what can be handled the same way everywhere:
errno is trusted from no constructor, and a zero-length probe has a non-zero key.
"""

import errno
import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Vendor:
    """A driver's habits. The defaults are those of one that keeps to the man pages."""

    #: It grants any inline size, and then reads the data by its key all the same.
    ignores_inline: bool = False
    #: It reads a request's first element even if the request says that it has none.
    reads_first_element: bool = False
    #: What a post fails with once the connection has ended, where others would flush it.
    errno_when_ended: int | None = None
    #: What ``ibv_create_cq`` fails with whatever the cause.
    blanket_cq_errno: int | None = None
    #: A short message arrives inside its completion, and polling copies it to the buffer.
    scatters_to_completion: bool = False
    #: The most private data that arrives whole, as iWARP.
    iwarp_private_data: int = 255
    #: As iWARP it reports a closed port as a reset and a rejection as a refusal, unlike siw.
    resets_for_closed_port: bool = False
    #: As iWARP it has immediates, and atomics if it says so, and talks only to its own kind.
    extends_iwarp: bool = False
    #: It flushes queue pairs before it reports that their port is down.
    reports_port_late: bool = False
    #: It reports an invalidation with the kernel's bit, which in user space means a checksum.
    misflags_invalidation: bool = False
    #: Its ``ibv_wr_set_sge_list`` gets the total wrong when the elements differ in length.
    miscounts_element_lists: bool = False
    #: When a READ's responses come out of sequence, it may report success for the unfinished READ,
    #: and only then fail the queue pair.
    completes_broken_reads: bool = False
    #: It counts retries over a whole message, however many of its packets get through.
    retries_per_message: bool = False
    #: It cannot map a queue at one offset. ``device.py`` has the way around that.
    has_invalid_offset: bool = False

    @property
    def slots_per_request(self) -> int:
        """How much of a send queue one request may take. See ``guard_length``."""
        return 2 if self.completes_broken_reads else 1

    def copied_receive(self) -> int:
        """Return the longest message that the driver copies into a receive with the CPU."""
        if not self.scatters_to_completion or os.environ.get("MLX5_SCATTER_TO_CQE") == "0":
            return 0
        # The message takes half of an entry, which has 64 bytes unless this asks for 128.
        return 32 if os.environ.get("MLX5_CQE_SIZE", "64") == "64" else 64


_MLX5 = Vendor(scatters_to_completion=True)
_MANA = Vendor(ignores_inline=True, errno_when_ended=errno.EINVAL)

# By ``vendor_id``, since udev renames devices. Broadcom's bnxt_re needs no entry.
_VENDORS = {
    # NVIDIA's firmware gives either the company's IEEE number or its PCI one.
    0x02C9: _MLX5,
    0x15B3: _MLX5,
    # Microsoft's MANA gives no id at all in Linux 6.12.
    0: _MANA,
    0x1414: _MANA,
    # Intel's irdma adds four bytes to the private data that arrives, and counts it in one byte.
    0x8086: Vendor(reads_first_element=True, iwarp_private_data=251, resets_for_closed_port=True),
    # Chelsio's cxgb4 counts four bytes of MPA's own in that byte.
    0x1425: Vendor(
        errno_when_ended=errno.EINVAL, iwarp_private_data=251, resets_for_closed_port=True
    ),
    # Alibaba's erdma.
    0x1DED: Vendor(
        reads_first_element=True,
        errno_when_ended=errno.EIO,
        blanket_cq_errno=errno.EIO,
        extends_iwarp=True,
    ),
    # rxe.
    0xFFFFFF: Vendor(
        reports_port_late=True,
        misflags_invalidation=True,
        miscounts_element_lists=True,
        completes_broken_reads=True,
        retries_per_message=True,
    ),
    # siw.
    0x626D74: Vendor(has_invalid_offset=True),
}


def vendor_of(vendor_id: int) -> Vendor:
    return _VENDORS.get(vendor_id) or Vendor()
