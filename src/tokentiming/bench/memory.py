"""Measures the peak memory of the process during a `with` block."""

import threading

import psutil


class PeakMemory:
    """Peak resident bytes, excluding memory-mapped files if the OS reports them separately."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._process = psutil.Process()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_memory, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _poll_memory(self) -> None:
        while True:
            usage = self._process.memory_info()
            self.peak_bytes = max(self.peak_bytes, usage.rss - getattr(usage, "shared", 0))
            if self._stop_event.wait(0.1):
                return
