"""Helpers for inspecting the HTML of a report."""

import html
import re

# A name that is markup in HTML, Matplotlib and Jinja, and must be displayed verbatim.
MARKUP_NAME = '</script><img src=x onerror="alert(1)"> $a^$ {{7*7}}'


def extract_text(page):
    """Return the visible text of an HTML page, with whitespace collapsed."""
    without_tags = re.sub(r"<(script|style).*?</\1>|<[^>]+>", " ", page, flags=re.DOTALL)
    return html.unescape(re.sub(r"\s+", " ", without_tags))
