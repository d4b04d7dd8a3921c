"""DOT to SVG and PNG, through Graphviz.

Their bytes differ between its versions, so each image carries a stamp of the DOT that it was drawn from.
"""

import hashlib
import re
import struct
import zlib

import graphviz

from agentfsm.diagram import style
from agentfsm.diagram.moves import INK

_PNG_INCHES = 80
"""A larger picture is scaled down, since time and memory grow with its area."""
_PNG_HEADER = 33
"""The signature and the IHDR chunk, which must come first."""


class RendererMissing(RuntimeError):
    """There is no Graphviz to draw with."""


def stamp(dot: str) -> str:
    return f"agentfsm source {hashlib.sha256(dot.encode()).hexdigest()[:16]}"


def _drawn(dot: str, format: str) -> bytes:
    try:
        import pygraphviz
    except ImportError:
        try:
            return bytes(graphviz.pipe("dot", format, dot.encode()))
        except graphviz.ExecutableNotFound:
            raise RendererMissing(
                "SVG and PNG need Graphviz. Run `pip install 'agentfsm[render]'`, or put `dot` on the PATH."
            ) from None
    return bytes(pygraphviz.AGraph(string=dot).draw(format=format, prog="dot"))


def png_of(dot: str) -> bytes:
    bounded = dot.replace("{", f'{{size="{_PNG_INCHES}";', 1)
    image, text = _drawn(bounded, "png"), b"Comment\0" + stamp(dot).encode()
    chunk = struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
    return image[:_PNG_HEADER] + chunk + image[_PNG_HEADER:]


def svg_of(dot: str) -> str:
    """Fit to be saved or inlined. It has its own background, so it reads on a page of either colour."""
    tag, _, body = _drawn(dot, "svg").decode().partition("<svg")[2].partition(">")
    # Graphviz's comments and tooltips only repeat the ids. Without them, a hyphen needs no escape.
    body = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", body).replace("&#45;", "-")
    dark = "".join(
        f'.agentfsm [{part}="{light}"]{{{part}:{color}}}'
        for light, color in style.DARK.items()
        for part in ("fill", "stroke")
    )
    current = ".agentfsm .current path:first-of-type{{stroke:{};stroke-width:4}}".format
    css = f"{current(INK['blue'])}@media (prefers-color-scheme:dark){{{dark}{current(style.DARK[INK['blue']])}}}"
    return f'<svg class="agentfsm"{tag}>\n<!-- {stamp(dot)} -->\n<style>{css}</style>{body}'
