"""Put the page together: its markup, style and scripts, and the model's data."""

import html
import json
from importlib.resources import files
from string import Template
from typing import Any, Final

SCRIPTS: Final = (
    "formulas",
    "elements",
    "summary",
    "plot",
    "costs",
    "tensors",
    "details",
    "sharding",
    "main",
)


def render(content: dict[str, Any], title: str) -> str:
    """The model's text goes in as JSON, in which no `<` can close the element that holds it."""
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        title=html.escape(title.encode(errors="replace").decode()),
        style=_asset("page.css"),
        data=data,
        script="\n".join(_asset(f"{name}.js") for name in SCRIPTS),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")
