"""Run a model in onnxruntime as the referee does: on the CPU, with optimisations off."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from foreshape.errors import ModelError, UsageError
from foreshape.onnx.type_protos import to_type_proto
from foreshape.types import Type

_FATAL_ONLY: Final = 4
_NOISE: Final = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |(?<!\S)\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)? (?:\[with .*?\] )?"
)


class Refusal(ModelError):
    """onnxruntime would not load the model, or would not run it on these inputs."""


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UsageError("running a model needs onnxruntime: pip install 'foreshape[verify]'") from None
    return onnxruntime


class Session:
    """A loaded model that gives its outputs, and the `exposed` tensors of its main graph too.

    `folder` is where its external data lies, and `inputs` replaces the declared types of inputs.
    """

    def __init__(
        self,
        model: ModelProto,
        exposed: Iterable[str] = (),
        *,
        folder: Path | None = None,
        inputs: Mapping[str, Type] | None = None,
        threads: int = 0,
    ) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        if folder is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(folder.resolve())
            )
        self.names = list(dict.fromkeys([*[output.name for output in model.graph.output], *exposed]))
        serialized = _prepared(model, self.names, inputs or {}).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(
                serialized, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no narrower base
            raise Refusal(f"onnxruntime cannot load the model: {_gist(error)}") from None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Each tensor by name: an array; a list for a sequence, a dict for a map, None for an empty optional."""
        try:
            return dict(zip(self.names, self._session.run(self.names, dict(feeds))))
        except Exception as error:
            raise Refusal(_gist(error)) from None


def _prepared(model: ModelProto, outputs: list[str], inputs: Mapping[str, Type]) -> ModelProto:
    """A copy without the declarations that the run is to judge: onnxruntime would trust them."""
    copy = ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    del graph.value_info[:], graph.output[:]
    for name in outputs:
        graph.output.add(name=name)
    for value in graph.input:
        if value.name in inputs:
            value.type.CopyFrom(to_type_proto(inputs[value.name]))
    for holder in (graph, *copy.functions):
        _forget_shapes(holder.node)
    return copy


def _forget_shapes(nodes: Iterable[NodeProto]) -> None:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                body: GraphProto = attribute.g
                del body.value_info[:]
                _forget_shapes(body.node)


def _gist(error: Exception) -> str:
    """onnxruntime's message on one line, less its status code and C++ signatures."""
    return " ".join(_NOISE.sub("", str(error)).split())
