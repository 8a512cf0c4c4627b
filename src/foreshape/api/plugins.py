"""Load users' operators from files."""

import os
import runpy
from pathlib import Path

from foreshape.errors import ForeshapeError, UsageError

_LOADED: dict[Path, dict[str, object]] = {}  # each file's globals, which its rules go on using


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a Python file that registers operators. A file that was loaded before is not run again."""
    file = Path(path).resolve()
    if file in _LOADED:
        return
    if not file.is_file():
        raise UsageError(f"the plugin {path} is not a file")
    try:
        _LOADED[file] = runpy.run_path(str(file), run_name=f"foreshape_plugin_{len(_LOADED)}")
    except ForeshapeError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"the plugin {path} raised {type(error).__name__}: {error}") from error
