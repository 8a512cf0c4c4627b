"""Read a .pt2 file into the light graph.

PyTorch's own loader may unpickle, and evaluates the text of sizes. This reads the JSON, and runs nothing.
"""

import json
import os
import sys
import zipfile
import zlib
from contextlib import suppress
from functools import partial
from typing import Any, Final

import torch

from foreshape.collector import without_collecting
from foreshape.dims import Dim, parse_dim
from foreshape.errors import ForeshapeError, UsageError
from foreshape.graph import Graph
from foreshape.torch.program.building import build_graph
from foreshape.torch.program.decoding import DTYPES, MALFORMED, Decoder, text, whole
from foreshape.torch.program.steps import Program

SCHEMA_VERSION: Final = 8
MAX_JSON_BYTES: Final = 256 << 20
MAX_CONSTANT_BYTES: Final = 1 << 16


@without_collecting
def read_archive(path: str | os.PathLike[str]) -> Graph:
    try:
        with zipfile.ZipFile(path) as file:
            return build_graph(_Archive(file).program())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"cannot read {path}: it is not a whole .pt2 archive ({error})") from None
    except ForeshapeError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    except MALFORMED as error:
        cause = f"{error} is missing" if type(error) is KeyError else str(error).partition("\n")[0]
        raise UsageError(f"cannot read {path}: its graph is malformed: {cause:.200}") from None


class _Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._members = {each.filename.partition("/")[2]: each for each in file.infolist()}
        graphs = [name for name in self._members if name.startswith("models/") and name.endswith(".json")]
        models = [name.removeprefix("models/").removesuffix(".json") for name in graphs]
        if not models:
            raise UsageError("it holds no exported program; write one with torch.export.save")
        if len(models) > 1 and "model" not in models:
            raise UsageError(f"it holds {len(models)} programs, and none is named 'model'")
        self._model = "model" if "model" in models else models[0]

    def program(self) -> Program:
        saved = json.loads(self._read(f"models/{self._model}.json", MAX_JSON_BYTES))
        if (version := whole(saved["schema_version"]["major"])) != SCHEMA_VERSION:
            raise UsageError(f"its format has version {version}, and only {SCHEMA_VERSION} is known")
        signature, steps = saved["graph_module"]["signature"], Decoder(saved["graph_module"]["graph"]).steps
        outputs = [
            position for position, spec in enumerate(signature["output_specs"]) if "user_output" in spec
        ]
        guards = list(map(text, saved.get("guards_code", ())))
        program = Program(steps, [], outputs, {}, set(), {}, {}, _ranges(saved["range_constraints"]), guards)
        weights, constants, holders = self._payloads("weights"), self._payloads("constants"), dict[str, str]()
        for step, spec in zip(
            steps[: len(saved["graph_module"]["graph"]["inputs"])], signature["input_specs"], strict=True
        ):
            ((kind, held),) = spec.items()
            if kind in ("parameter", "buffer"):
                name = program.weights[step.name] = text(held[f"{kind}_name"])
                if kind == "buffer":
                    program.buffers.add(step.name)
                place = self._place(weights.get(name))
                if place and (first := holders.setdefault(place, step.name)) != step.name:
                    program.ties[step.name] = first
            elif kind == "tensor_constant" and held["tensor_constant_name"] in constants:
                program.loaders[step.name] = partial(self._constant, constants[held["tensor_constant_name"]])
            elif kind == "user_input" and ("as_tensor" in held["arg"] or "as_sym_int" in held["arg"]):
                program.inputs.append(step.name)
        return program

    def _read(self, name: str, limit: int) -> bytes:
        member = self._members[name]
        if member.file_size > limit:
            raise UsageError(f"its {name!r} has {member.file_size:,} bytes, past the limit of {limit:,}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise UsageError(f"its {name!r} is encrypted, or packed in a way that PyTorch does not write")
        with self._file.open(member) as stream:
            return stream.read(member.file_size + 1)

    def _payloads(self, kind: str) -> Any:
        """Where each weight or constant is stored."""
        name = f"data/{kind}/{self._model}_{kind}_config.json"
        return json.loads(self._read(name, MAX_JSON_BYTES))["config"] if name in self._members else {}

    def _place(self, payload: Any) -> str | None:
        """Equal for tied weights. Those that were never real share one empty file, and are not tied by it."""
        member = payload and self._members.get(f"data/weights/{payload['path_name']}")
        return repr((member.filename, payload["tensor_meta"])) if member and member.file_size else None

    def _constant(self, payload: Any) -> torch.Tensor | None:
        """From raw bytes. One that is pickled, or was never real, has no known value."""
        member = self._members.get(f"data/constants/{payload['path_name']}")
        if payload["use_pickle"] or member is None or not 0 < member.file_size <= MAX_CONSTANT_BYTES:
            return None
        if (
            "byteorder" in self._members
            and self._read("byteorder", MAX_CONSTANT_BYTES) != sys.byteorder.encode()
        ):
            return None
        meta = payload["tensor_meta"]
        data = bytearray(self._read(member.filename.partition("/")[2], MAX_CONSTANT_BYTES))
        sizes, strides = ([whole(each["as_int"]) for each in meta[key]] for key in ("sizes", "strides"))
        flat = torch.frombuffer(data, dtype=DTYPES[meta["dtype"]])
        return flat.as_strided(sizes, strides, whole(meta["storage_offset"]["as_int"]))


def _ranges(saved: Any) -> dict[Dim, tuple[int | None, int | None]]:
    ranges = {}
    for formula, ends in saved.items():
        low, high = (None if ends[end] is None else whole(ends[end]) for end in ("min_val", "max_val"))
        with suppress(UsageError):  # a range of something that is not a size
            ranges[parse_dim(formula)] = low, high
    return ranges
