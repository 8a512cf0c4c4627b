"""onnxruntime's own operators. Importing this registers every module of the package.

onnx has no schemas for them, so each rule's signature gives its inputs, attributes and defaults.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
