"""Builds HTML, escaping every string that is not `Markup`."""

import base64
import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """HTML that needs no escaping."""


def render_tag(name: str, *children: str, **attributes: str) -> Markup:
    """Render the element `name` with `children` and `attributes`; `class_` stands for `class`."""
    attribute_text = "".join(
        f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items()
    )
    content = "".join(
        child if isinstance(child, Markup) else html.escape(child) for child in children
    )
    return Markup(
        f"<{name}{attribute_text}>"
        if name == "img"
        else f"<{name}{attribute_text}>{content}</{name}>"
    )


def render_card(title: str, caption: str, *content: Markup, wide: bool = False) -> Markup:
    heading = render_tag("h2", title), render_tag("p", caption)
    return render_tag("section", *heading, *content, class_="wide" if wide else "half")


def render_image(svg: bytes, description: str) -> Markup:
    source = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    return render_tag("img", src=source, alt=description)


def render_row(cells: Iterable[str], **attributes: str) -> Markup:
    return render_tag("tr", *(render_tag("td", cell) for cell in cells), **attributes)


def render_table(headings: Sequence[str], rows: Iterable[Markup], css_class: str) -> Markup:
    head = render_tag(
        "thead",
        render_tag("tr", *(render_tag("th", render_tag("span", heading)) for heading in headings)),
    )
    return render_tag(
        "div",
        render_tag("table", head, render_tag("tbody", *rows), class_=css_class),
        class_="scroll",
    )
