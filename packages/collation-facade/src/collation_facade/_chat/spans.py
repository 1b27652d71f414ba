"""Find the character spans of the assistant's turns in rendered conversations.

A template that has `{% generation %}` blocks declares the spans. With any other template, a turn
is the text that its message adds to the generation prompt of the messages before it. Both methods
are verified against the rendering of the whole conversation, for every conversation.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Conversation = Sequence[Message]
Span = tuple[int, int]  # `(start, stop)`: half-open character indices.

# Unicode reserves these noncharacters for internal use.
_START_MARKER, _END_MARKER = "\ufdd0", "\ufdd1"
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(generation|endgeneration)\s*([-+]?%\})")
_PLACEHOLDER_ANSWER: Message = {"role": "assistant", "content": _START_MARKER}


class SpanFinder:
    """Renders conversations with the chat template that `tokenizer` selects for `tools`."""

    def __init__(self, tokenizer: Any, tools: Any = None) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self.template: str = tokenizer.get_chat_template(tools=tools)
        self.has_generation_blocks = bool(_GENERATION_TAG.search(self.template))

    def render(self, conversations: Sequence[Conversation], **options: Any) -> list[str]:
        """Return the text of each of `conversations`. `options` go to `apply_chat_template`."""
        if not conversations:
            return []
        texts: list[str] = self._tokenizer.apply_chat_template(
            conversations, tools=self._tools, tokenize=False, **options
        )
        return texts

    def find_spans(
        self, conversations: Sequence[Conversation], texts: Sequence[str]
    ) -> list[list[Span]]:
        """Return the assistant's spans in each of `texts`, the renderings of `conversations`."""
        if self.has_generation_blocks:
            return self._find_marked_spans(conversations, texts)
        turns = [
            (row, index)
            for row, conversation in enumerate(conversations)
            for index, message in enumerate(conversation)
            if message["role"] == "assistant"
        ]
        prompts = self._render_prompts([conversations[row][:index] for row, index in turns])
        # A conversation's last message needs no rendering of its own.
        inner_turns = [(row, index) for row, index in turns if index + 1 < len(conversations[row])]
        prefixes = self.render([conversations[row][: index + 1] for row, index in inner_turns])
        prefix_by_turn = dict(zip(inner_turns, prefixes, strict=True))
        spans: list[list[Span]] = [[] for _ in texts]
        for (row, index), prompt in zip(turns, prompts, strict=True):
            text, conversation = texts[row], conversations[row]
            prefix = prefix_by_turn.get((row, index), text)
            if not text.startswith(prefix):  # Some templates end a whole conversation with EOS.
                prefix = prefix.removesuffix(self._tokenizer.eos_token or "")
            if not text.startswith(prompt):  # A tool call may omit the space before an answer.
                prompt = prompt.rstrip()
            if not (text.startswith(prefix) and prefix.startswith(prompt) and prefix != prompt):
                raise _create_template_error(
                    f"its text for the messages up to {index} is not a prefix of its text for the "
                    "whole conversation, or does not extend its generation prompt",
                    conversation,
                )
            turn = _strip_separator(prefix[len(prompt) :], conversation[index])
            spans[row].append((len(prompt), len(prompt) + len(turn)))
        return spans

    def _render_prompts(self, histories: Sequence[Conversation]) -> Iterator[str]:
        """Yield the text that precedes the assistant's answer to each of `histories`.

        If the template has no generation prompt, a placeholder answer reveals the header.
        """
        has_prompt = "add_generation_prompt" in self.template
        prompts = iter(
            self.render([x for x in histories if has_prompt and x], add_generation_prompt=True)
        )
        for history in histories:
            if has_prompt and history:
                yield next(prompts)
                continue
            (text,) = self.render([[*history, _PLACEHOLDER_ANSWER]])
            if text.count(_START_MARKER) != 1:
                raise _create_template_error("it does not render an answer exactly once", history)
            prompt = text.partition(_START_MARKER)[0]
            (history_text,) = self.render([history]) if history else ("",)
            # Whitespace alone is no header. The model has to generate it, so it is in the turn.
            yield history_text if prompt.rstrip() == history_text.rstrip() else prompt

    def _find_marked_spans(
        self, conversations: Sequence[Conversation], texts: Sequence[str]
    ) -> list[list[Span]]:
        """Read the spans of the `{% generation %}` blocks, by making the tags print markers.

        `return_assistant_tokens_mask` is not used, because it misplaces a span's boundary that
        falls on whitespace without offsets or on a character of several tokens.
        """
        template = _GENERATION_TAG.sub(_to_marker_tag, self.template)
        marked_texts = self.render(conversations, chat_template=template)
        all_spans = []
        for conversation, text, marked in zip(conversations, texts, marked_texts, strict=True):
            parts = marked.replace(_END_MARKER, _START_MARKER).split(_START_MARKER)
            spans, offset = [], 0
            for before, turn in zip(parts[::2], parts[1::2], strict=False):
                start, offset = offset + len(before), offset + len(before) + len(turn)
                spans.append((start, offset))
            has_answer = any(message["role"] == "assistant" for message in conversation)
            if "".join(parts) != text or len(parts) % 2 == 0 or (has_answer and not spans):
                raise _create_template_error(
                    "its {% generation %} blocks do not enclose the answers", conversation
                )
            all_spans.append(spans)
        return all_spans


def _to_marker_tag(tag: re.Match[str]) -> str:
    """Return a block that prints a marker, with the same whitespace control as `tag`."""
    opening, name, closing = tag.groups()
    marker = _START_MARKER if name == "generation" else _END_MARKER
    return f"{opening} if true %}}{marker}{{% endif {closing}"


def _strip_separator(turn: str, message: Message) -> str:
    """Remove the whitespace that follows the end-of-turn marker, such as `<|im_end|>`.

    If the template has no such marker, the whitespace is what ends the turn, and is kept.
    """
    stripped, content = turn.rstrip(), message.get("content")
    has_no_marker = isinstance(content, str) and stripped.lstrip() == content.strip()
    return turn if has_no_marker else stripped


def _create_template_error(reason: str, conversation: Conversation) -> ValueError:
    return ValueError(
        f"cannot locate the assistant's turns with this chat template: {reason}. Set "
        "tokenizer.chat_template to a template that encloses each answer in {% generation %} and "
        f"{{% endgeneration %}}. The conversation is {list(conversation)!r:.300}"
    )
