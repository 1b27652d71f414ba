"""Reuse the assistant's spans between conversations that have the same roles.

Finding spans by prefixes takes time quadratic in the number of turns. So they are found once for
each sequence of roles, with placeholders as contents. That layout applies to a conversation only if
inserting its contents gives exactly its rendered text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from .spans import Conversation, Span, SpanFinder

_PLACEHOLDER = "\ufdd2"  # A Unicode noncharacter.
_MAX_CACHED_LAYOUTS = 1024

# A character index without the contents, and the number of contents before it.
_Boundary = tuple[int, int]


@dataclass(frozen=True)
class _Layout:
    """The template's text around the contents of a conversation, and the spans relative to it."""

    separators: list[str]
    spans: list[tuple[_Boundary, _Boundary]]

    def match_spans(self, contents: list[str], text: str) -> list[Span] | None:
        """Return the spans in `text`, or `None` unless it is this layout around `contents`."""
        if self._insert_contents(contents) != text:
            contents = [content.strip() for content in contents]  # Many templates apply `trim`.
            if self._insert_contents(contents) != text:
                return None
        offsets = [0, *accumulate(map(len, contents))]
        return [(start + offsets[i], stop + offsets[j]) for (start, i), (stop, j) in self.spans]

    def _insert_contents(self, contents: list[str]) -> str:
        return "".join(chain.from_iterable(zip(self.separators, [*contents, ""], strict=True)))


class LayoutCache:
    """Finds spans in linear time where a layout applies, and with a `SpanFinder` elsewhere."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[str, ...], _Layout | None] = {}

    def find_spans(
        self, finder: SpanFinder, conversations: Sequence[Conversation], texts: Sequence[str]
    ) -> list[list[Span]]:
        """Return the assistant's spans in each of `texts`, the renderings of `conversations`."""
        if finder.has_generation_blocks:  # That method is linear already.
            return finder.find_spans(conversations, texts)
        matches = [self._match_spans(finder, *x) for x in zip(conversations, texts, strict=True)]
        rows = [row for row, spans in enumerate(matches) if spans is None]
        found = iter(finder.find_spans([conversations[x] for x in rows], [texts[x] for x in rows]))
        return [next(found) if spans is None else spans for spans in matches]

    def _match_spans(
        self, finder: SpanFinder, conversation: Conversation, text: str
    ) -> list[Span] | None:
        if not all(len(x) == 2 and isinstance(x.get("content"), str) for x in conversation):
            return None
        roles = [message["role"] for message in conversation]
        key = (finder.template, *roles)
        try:
            layout = self._layouts[key]
        except KeyError:
            if len(self._layouts) >= _MAX_CACHED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = _create_layout(finder, roles)
        return layout.match_spans([x["content"] for x in conversation], text) if layout else None


def _create_layout(finder: SpanFinder, roles: list[str]) -> _Layout | None:
    """Return the layout of messages with `roles`, or `None` if the template gives them none."""
    conversation = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    try:
        (text,) = finder.render([conversation])
        (spans,) = finder.find_spans([conversation], [text])
    except Exception:  # A template may raise anything. The real conversation reports its own error.
        return None
    separators = text.split(_PLACEHOLDER)
    if len(separators) != len(roles) + 1:
        return None

    def to_boundary(index: int) -> _Boundary:
        content_count = text.count(_PLACEHOLDER, 0, index)
        return index - content_count, content_count

    return _Layout(separators, [(to_boundary(start), to_boundary(stop)) for start, stop in spans])
