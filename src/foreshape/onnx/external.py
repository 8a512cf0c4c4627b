"""Take a model's external data along to another folder."""

import filecmp
import os
import shutil
from collections import defaultdict
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from onnx import ModelProto, StringStringEntryProto, TensorProto

from foreshape.atomic import write_atomically
from foreshape.errors import UsageError
from foreshape.onnx.weights import tensors_of


def carry_external_data(model: ModelProto, folder: Path, out: Path, undo: ExitStack) -> None:
    """Make the data that lies in `folder` loadable from beside `out`. Closing `undo` removes the copies.

    A file that is missing stays missing. No file is overwritten: a copy whose name is taken gets another,
    and the model is changed to match.
    """
    folder, destination, taken = _real(folder), _real(out.parent), {_real(out)}
    for location, entries in _locations(model).items():
        source = _real(folder / location)
        if source == _real(out):
            raise UsageError(f"cannot write {out}: it holds the model's external data")
        if destination == folder or (out.exists() and not out.is_file()):  # nothing lies beside a device
            continue
        if os.path.isabs(location) or not source.is_relative_to(folder):
            raise UsageError(
                f"cannot write {out}: the external data {location!r} lies outside the model's folder, or is "
                "a link that leads out; put the file itself beside the model, or write to the same folder"
            )
        if not os.path.isfile(source):
            continue
        target = _free_name(source, destination / source.relative_to(folder), taken)
        taken.add(target)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(source, "rb") as data, write_atomically(target) as copy:
                shutil.copyfileobj(data, copy, 1 << 20)
            undo.callback(target.unlink)
        for entry in entries:
            entry.value = target.relative_to(destination).as_posix()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _locations(model: ModelProto) -> dict[str, list[StringStringEntryProto]]:
    found = defaultdict(list)
    for tensor in tensors_of(model):
        for entry in tensor.external_data if tensor.data_location == TensorProto.EXTERNAL else ():
            if entry.key == "location" and "\0" not in entry.value:
                found[entry.value].append(entry)
    return found


def _free_name(source: Path, wanted: Path, taken: set[Path]) -> Path:
    """The first name that is free, or that holds the same bytes already."""
    if _real(wanted.parent) != wanted.parent:
        raise UsageError(f"cannot copy the external data to {wanted}: its folder is a link")
    names = (wanted.with_name(f"{wanted.name}.{n}") if n else wanted for n in count())
    return next(
        name
        for name in names
        if name not in taken
        and not name.is_symlink()
        and (not name.exists() or filecmp.cmp(source, name, shallow=False))
    )
