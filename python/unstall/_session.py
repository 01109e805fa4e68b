"""The interface of onnxruntime's `InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._engine import Engine, Options, Port, Source, check_names
from ._session_options import SessionOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes it."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """For each axis: its size, its name, or None."""


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """An engine and one context behind onnxruntime's methods. Threads that share it take turns."""

    engine: Engine

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Without `device`, the first provider chooses the CPU or a `device_id`. Keywords outrank `sess_options`."""
        if isinstance(sess_options, SessionOptions):
            options.setdefault("threads", sess_options.intra_op_num_threads)
            options["dims"] = {**sess_options._dims, **options.get("dims", {})}
        if providers:
            first = providers[0]
            name, chosen = (first, (provider_options or [{}])[0]) if isinstance(first, str) else first
            if name == "CPUExecutionProvider":
                options.setdefault("device", "cpu")
            elif "device_id" in chosen:
                options.setdefault("device", f"cuda:{chosen['device_id']}")
        self.engine = Engine(path_or_bytes, **options)
        self._context = self.engine.context()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them if none is named. It takes and gives what `Context.run` does."""
        known = [port.name for port in self.engine.outputs]
        check_names(output_names or (), known, "output")
        outputs = self._context.run(input_feed)
        return [outputs[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self.engine.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self.engine.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self.engine._native.metadata())

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider" if self.engine.device == "cpu" else "CUDAExecutionProvider"]

    def _describe(self, ports: Sequence[Port]) -> list[NodeArg]:
        declared = self.engine._native.declared()

        def describe(port: Port) -> NodeArg:
            axes = declared.get(port.name, [])
            if len(axes) != len(port.dims):
                axes = [None] * len(port.dims)
            if ports is self.engine.outputs:
                # What the file leaves unnamed may still be static.
                axes = [
                    int(dim) if axis is None and dim.isdigit() else axis
                    for axis, dim in zip(axes, port.dims, strict=True)
                ]
            return NodeArg(port.name, f"tensor({ONNX_TYPES.get(port.dtype, port.dtype)})", axes)

        return [describe(port) for port in ports]
