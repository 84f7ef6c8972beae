"""Rendering of sections as one self-contained HTML file."""

import base64
import hashlib
import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
from markupsafe import Markup

from megamorph import __version__
from megamorph.report.components import ImageBlock, Section
from megamorph.report.plotting.style import encode_figure

_MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "gif": "image/gif", "webp": "image/webp"}
_SCRIPT_FILES = ("slice_viewer.js", "scan_table.js", "page.js")
_PRINT_EXTENSIONS = ("pdf", "png")
_MAX_SLUG_LENGTH = 60


@dataclass(frozen=True)
class Report:
    """A report that has been written. It can be used as a path, and displays itself in a notebook.

    Attributes
    ----------
    location : str
        The path or URL of the file.
    html : str
        The content of the file.
    """

    location: str
    html: str = field(repr=False)

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.location

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts allow-downloads" style="width: 100%; height: 80vh; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def render_page(title: str, subtitle: str, sections: Sequence[Section], *, show_contents: bool = True) -> str:
    """Return the HTML of a page. Without a table of contents, it has a compact layout for printing on one sheet."""
    script = "".join(map(_read_asset, _SCRIPT_FILES))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(_read_asset("page.html")).render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        show_contents=show_contents,
        version=__version__,
        stylesheet=Markup(_read_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        encode_data_uri=encode_data_uri,
        format_figure_stem=_format_figure_stem,
        get_type_name=lambda block: type(block).__name__,
    )


def iter_figure_files(sections: Sequence[Section]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file of each figure, numbered as on the page."""
    images = [block for section in sections for block in section.blocks if isinstance(block, ImageBlock)]
    for number, image in enumerate(images, 1):
        stem = _format_figure_stem(number, image.name)
        yield f"{stem}.{image.extension}", image.data
        if image.figure:
            for extension in _PRINT_EXTENSIONS:
                yield f"{stem}.{extension}", encode_figure(image.figure, extension)


def encode_data_uri(data: bytes, extension: str) -> str:
    return f"data:{_MEDIA_TYPES[extension]};base64,{base64.b64encode(data).decode()}"


def _format_figure_stem(number: int, name: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:_MAX_SLUG_LENGTH]
    return f"{number:02d}-{slug}"


def _read_asset(name: str) -> str:
    return (files("megamorph.report") / "assets" / name).read_text("utf-8")
