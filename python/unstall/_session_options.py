"""What a script for onnxruntime sets up before it makes a session."""

import enum
from dataclasses import dataclass, field

from . import _native
from ._errors import UnsupportedError


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class RunOptions:
    """The settings of onnxruntime's log, which have no effect."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0


@dataclass(slots=True)
class SessionOptions:
    """The threads and the overrides of dimensions take effect. The rest tune onnxruntime itself, and change nothing.

    What would ask for more than tuning, such as a profile or an optimised file, is not here: setting it is an error.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _dims: dict[str, tuple[int, int, int]] = field(default_factory=dict, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The same as `dims={name: (size, size, size)}`."""
        self._dims[name] = (size, size, size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def register_custom_ops_library(self, path: object) -> None:
        raise UnsupportedError(f"{path} cannot be used: there are no custom operators; export the model without them")


def get_available_providers() -> list[str]:
    """With CUDA's first, if this machine has a GPU that can be used."""
    return ["CUDAExecutionProvider"] * _native.has_gpu() + ["CPUExecutionProvider"]


def get_device() -> str:
    """`GPU` if this machine has one that can be used, or else `CPU`."""
    return "GPU" if _native.has_gpu() else "CPU"
