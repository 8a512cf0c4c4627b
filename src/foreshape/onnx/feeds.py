"""The user's own inputs: read them, and find the sizes that they have."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from foreshape.engine.inference import Inference
from foreshape.errors import UsageError
from foreshape.onnx.audit import Audit

Feeds: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""Arrays or .npy paths by input name; an .npz file; or, for a model with one input, an .npy file."""


def read_feeds(feeds: Feeds, inference: Inference) -> dict[str, Any]:
    """One value for each input that has no default."""
    if not isinstance(feeds, Mapping | str | os.PathLike):
        raise UsageError(
            f"cannot feed a {type(feeds).__name__}; give arrays by input name, or a file of them"
        )
    inputs = inference.graph.inputs
    required = [name for name in inputs if name not in inference.graph.defaults]
    given = feeds if isinstance(feeds, Mapping) else _load(Path(feeds))
    if not isinstance(given, Mapping):
        if len(required) != 1:
            raise UsageError(
                f"{feeds} holds one array, and the model takes {required}; name its input, or use .npz"
            )
        given = {required[0]: given}
    if extra := [name for name in given if name not in inputs]:
        raise UsageError(f"the model has no input named {extra[0]!r}; it has {', '.join(map(repr, inputs))}")
    if missing := [name for name in required if name not in given]:
        raise UsageError(f"no array is given for the input {missing[0]!r}")
    return {name: _value(name, each) for name, each in given.items()}


def _value(name: str, given: Any) -> Any:
    value = _load(Path(given)) if isinstance(given, str | os.PathLike) else given
    if value is not given and isinstance(value, dict):
        raise UsageError(f"give the input {name!r} an .npy file; {given} holds several arrays")
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return array.astype(object if array.dtype.kind in "SU" else array.dtype.newbyteorder("="), copy=False)


def _load(path: Path) -> Any:
    """Never unpickles."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise UsageError(f"{path} is not an .npy or .npz file of plain arrays") from None


def sizes_of(feeds: Mapping[str, Any], inference: Inference) -> dict[str, int]:
    """The values that these inputs give to the free sizes."""
    audit = Audit({})
    for name, value in feeds.items():
        audit.hold(name, inference.types[name], value)
    audit.settle()
    if audit.contradictions:
        raise UsageError(f"an array does not fit its input {audit.contradictions[0]}")
    return {name: audit.known[name] for name in inference.free_sizes if name in audit.known}
