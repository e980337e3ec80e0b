"""Settings for glibc's malloc. A fresh buffer costs a page fault for every 4 kB that is touched."""

import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def reuse_buffers() -> None:
    """Keeps freed buffers of up to 32 MB, such as files and images, for the next ones."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def restart_with_huge_pages() -> None:
    """Without a GPU, XLA takes gigabytes afresh for every step. Huge pages make that cheap.

    glibc reads this setting only as a process starts. Keeping so large a buffer in the heap instead
    is no remedy: it fragments, and the heap grows by the buffer's size.
    """
    run_directly = sys.orig_argv[1:] == sys.argv and os.path.isfile(sys.argv[0])
    if run_directly and "GLIBC_TUNABLES" not in os.environ and not os.path.exists("/dev/nvidiactl"):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | HUGE_PAGES)
