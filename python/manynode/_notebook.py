"""A result's table and plots, as a notebook shows them."""

import base64
import html
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ._call import Call
from ._errors import Error


def to_html(text: str, plots: Iterable[str]) -> str:
    return f'<pre>{html.escape(text)}</pre><div style="display: flex; flex-wrap: wrap">{"".join(plots)}</div>'


def plots_of_page(page: Path) -> list[str]:
    """Those that the page shows without a click, under their headings."""
    try:
        shown = re.sub(r"<details.*?</details>", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    except OSError:
        return []
    parts = []
    for section in shown.split("<h2>"):
        heading, has_heading, _ = section.partition("</h2>")
        figures = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", section, flags=re.DOTALL)
        if figures and has_heading:
            parts.append(f'<b style="width: 100%">{heading}</b>')
        parts += [_figure(svg, caption) for caption, svg in figures]
    return parts


def plots_of_run(folder: Path) -> list[str]:
    """Those of its report, or none if it can have none yet."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            Call("report", folder).flags(out=scratch).run(progress=False)
        except Error:
            return []
        return plots_of_page(Path(scratch, "report.html"))


def plot_of_file(file: Path) -> str:
    return _figure(file.read_text(encoding="utf-8"), "")


def _figure(svg: str, caption: str) -> str:
    # Notebooks strip inline SVG from outputs that they do not trust, but keep images.
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    image = f'<img src="{source}" width="440" style="background: white">'
    return f'<figure style="margin: 0.5em; max-width: 440px"><figcaption>{caption}</figcaption>{image}</figure>'
