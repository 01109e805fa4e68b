"""Tells whether other processes leave the GPU alone."""

import ctypes
import statistics
import time
from functools import cache

# Beside another busy context, each call on an H200 waited about 2,300 us for its time slice.
QUIET_SECONDS = 300e-6
LAUNCHES = 9
EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }\n"


class Card:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context, module, self._kernel = (ctypes.c_void_p() for _ in range(3))
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", ctypes.byref(module), EMPTY_KERNEL)
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"empty")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise OSError(f"{name} gave the error {status}")

    def _launch(self) -> float:
        began = time.perf_counter()
        self._call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        self._call("cuCtxSynchronize")
        return time.perf_counter() - began

    def is_quiet(self) -> bool:
        self._call("cuCtxSetCurrent", self._context)
        return statistics.median(self._launch() for _ in range(LAUNCHES)) < QUIET_SECONDS


@cache
def card() -> Card:
    return Card()
