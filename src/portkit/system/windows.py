"""Calls the Windows API for job objects and file change times. On other systems, this module is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes
    from functools import cache
    from pathlib import Path

    KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    KERNEL.CreateJobObjectW.restype = wintypes.HANDLE
    EXTENDED_LIMITS, KILL_ON_CLOSE = 9, 0x2000
    EPOCH = 116_444_736_000_000_000  # 1970, in ticks of 100 ns

    @cache
    def _job() -> wintypes.HANDLE:
        job, limits = wintypes.HANDLE(KERNEL.CreateJobObjectW(None, None)), (ctypes.c_uint32 * 36)()
        limits[4] = KILL_ON_CLOSE  # LimitFlags, in a JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64 bits
        KERNEL.SetInformationJobObject(job, EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        return job

    def end_with_us(process_handle: int) -> None:
        """Make a process and its descendants end when this one does, even if it is killed."""
        KERNEL.AssignProcessToJobObject(_job(), wintypes.HANDLE(process_handle))

    def change_time(path: Path) -> int:
        """Return a file's last change time in nanoseconds. On Windows, Python's st_ctime is the creation time."""
        times = (ctypes.c_int64 * 5)()  # a FILE_BASIC_INFO
        with path.open("rb") as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            KERNEL.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        return (int(times[3]) - EPOCH) * 100
