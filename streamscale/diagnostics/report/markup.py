"""Building HTML. Every string is escaped unless it is an instance of `Html`."""

from collections.abc import Iterable
from html import escape

from streamscale.messages import escape_control_characters

_VOID_TAGS = ("input", "meta", "link")


class Html(str):
    """Markup that needs no further escaping."""

    __slots__ = ()


type Content = str | Iterable[Content] | None


def render_tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """Return an element. Nested `content` is flattened, and None is omitted anywhere.

    In an attribute's name, underscores become hyphens, and `class_` becomes `class`.
    """
    attribute_text = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    end_tag = "" if name in _VOID_TAGS else f"</{name}>"
    return Html(f"<{name}{attribute_text}>{_render_content(content)}{end_tag}")


def _render_content(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return _escape_text(content)
    return "".join(map(_render_content, content or ()))


def _escape_text(text: str) -> str:
    if not text.isprintable():
        text = escape_control_characters(text)
    return escape(text)
