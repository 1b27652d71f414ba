"""`ChatTokenizer`: from conversations to token ids and labels."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._utils.columns import IGNORE_INDEX, Index, take_rows
from .._utils.validation import validate_choice, validate_integer, validate_keys
from .layouts import LayoutCache
from .parsing import parse_conversations, parse_tools
from .spans import Conversation, Span, SpanFinder

TokenRows = list[list[int]]


class ChatTokenizer:
    """Tokenizes conversations with the tokenizer's chat template, and labels the assistant's turns.

    It is a function for `ParquetLoader`'s `map_batches`. The result has `input_ids`, which equal
    those of `apply_chat_template`, and `labels`, which are -100 outside the assistant's turns. Both
    are lists of unpadded lists. A turn includes its tool calls and its end-of-turn token, but not
    its header. If the template has `{% generation %}` blocks, they define the turns.

    An entry named `tools` gives each row's tool definitions, as a list or as JSON text. All other
    entries are passed through.

    Args:
        tokenizer: A transformers tokenizer that has a chat template.
        key: The entry with one list of messages per row. If it is a list of entries, each name is
            the prefix of its results, as in `chosen_input_ids` and `chosen_labels`.
        max_length: The maximum number of tokens in a conversation, or `None` for no limit.
        overflow: What happens to a longer conversation: `"error"` raises `ValueError`, `"drop"`
            removes the whole row, and `"truncate"` keeps the first `max_length` tokens. The first
            drop or truncation issues a warning.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        key: str | Sequence[str] = "messages",
        max_length: int | None = None,
        overflow: Literal["error", "drop", "truncate"] = "error",
    ) -> None:
        _validate_tokenizer(tokenizer)
        validate_choice("overflow", overflow, ("error", "drop", "truncate"))
        if max_length is not None:
            max_length = validate_integer("max_length", max_length, minimum=1)
        elif overflow != "error":
            raise ValueError(f"overflow={overflow!r} has no effect without max_length; pass both")
        self._tokenizer, self._max_length, self._overflow = tokenizer, max_length, overflow
        self._prefixes = {x: "" if isinstance(key, str) else f"{x}_" for x in validate_keys(key)}
        self._layouts, self._has_warned = LayoutCache(), False

    def __call__(self, batch: Mapping[str, Any], rng: object = None) -> dict[str, Any]:
        """Return `batch` with its conversations replaced by ids and labels. `rng` is not used.

        Raises:
            ValueError: If the assistant's turns cannot be located with certainty, or a
                conversation is longer than `max_length` and `overflow` is `"error"`.
        """
        tokens: dict[str, TokenRows] = {}
        tools = None if batch.get("tools") is None else parse_tools(batch["tools"])
        for key, prefix in self._prefixes.items():
            if key not in batch:
                raise KeyError(f"key names {key!r}, but the batch has only {list(batch)}")
            conversations = parse_conversations(key, batch[key])
            ids, labels = self._tokenize(*self._render(conversations, tools))
            tokens[f"{prefix}input_ids"], tokens[f"{prefix}labels"] = ids, labels
        others = {
            name: entry
            for name, entry in batch.items()
            if name != "tools" and name not in self._prefixes
        }
        if duplicates := sorted(others.keys() & tokens.keys()):
            raise ValueError(
                f"the batch already has {duplicates}, which ChatTokenizer adds; rename those "
                "entries, or omit them with the loader's `columns`"
            )
        return self._apply_overflow(tokens, others)

    def _render(
        self, conversations: list[Conversation], tools: list[Any] | None
    ) -> tuple[list[str], list[list[Span]]]:
        """Return the text of each conversation, and the assistant's spans in it."""
        groups = [(conversations, None)]
        if tools is not None:  # One call of the template takes one list of tools.
            groups = [([x], y) for x, y in zip(conversations, tools, strict=True)]
        texts, spans = [], []
        for group, group_tools in groups:
            finder = SpanFinder(self._tokenizer, group_tools)
            group_texts = finder.render(group)
            texts += group_texts
            if group_tools is None:
                spans += self._layouts.find_spans(finder, group, group_texts)
            else:
                spans += finder.find_spans(group, group_texts)
        return texts, spans

    def _tokenize(self, texts: list[str], spans: list[list[Span]]) -> tuple[TokenRows, TokenRows]:
        """Return the ids of `texts`, and labels for each token that overlaps one of `spans`."""
        if not texts:
            return [], []
        encoded = self._encode(texts)
        all_labels = []
        for row, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            labels = [IGNORE_INDEX] * len(ids)
            for start, stop in spans[row]:
                if start == stop:
                    continue
                if self._tokenizer.is_fast:
                    tokens = _find_tokens_by_offset(encoded.encodings[row], start, stop, len(text))
                else:
                    tokens = self._find_tokens_by_prefix(text, ids, start, stop)
                labels[tokens] = ids[tokens]
            all_labels.append(labels)
        return encoded["input_ids"], all_labels

    def _encode(self, texts: list[str]) -> Any:
        return self._tokenizer(
            texts,
            add_special_tokens=False,  # The template has added them.
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=self._max_length is None,  # Warns about texts longer than `model_max_length`.
        )

    def _find_tokens_by_prefix(self, text: str, ids: list[int], start: int, stop: int) -> slice:
        """Locate `text[start:stop]` in `ids`, for a tokenizer that reports no offsets."""
        before, through = self._encode([text[:start], text[:stop]])["input_ids"]
        if ids[: len(through)] != through:
            raise ValueError(
                f"the {type(self._tokenizer).__name__} merges the end of an answer with the text "
                f"after it, {text[stop : stop + 20]!r}, and reports no offsets; use a fast "
                "tokenizer"
            )
        # The prompt's last token may merge with the answer's first characters.
        mismatches = (i for i, (x, y) in enumerate(zip(before, ids, strict=False)) if x != y)
        return slice(next(mismatches, len(before)), len(through))

    def _apply_overflow(
        self, tokens: dict[str, TokenRows], others: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the whole batch, after enforcing `max_length` on the rows of `tokens`."""
        limit = self._max_length
        lengths = np.max([list(map(len, rows)) for rows in tokens.values()], axis=0)
        if limit is None or (lengths <= limit).all():
            return tokens | others
        problem = f"a conversation has {lengths.max()} tokens, but max_length is {limit}"
        if self._overflow == "error":
            raise ValueError(f'{problem}; raise max_length, or pass overflow="drop" or "truncate"')
        if not self._has_warned:
            warnings.warn(
                f"{problem}: overflow={self._overflow!r} applies to {(lengths > limit).sum()} of "
                f"this batch's {len(lengths)} rows. Later batches are not reported",
                stacklevel=3,
            )
            self._has_warned = True
        if self._overflow == "truncate":
            return {name: [row[:limit] for row in rows] for name, rows in tokens.items()} | others
        return _take_nested_rows(tokens | others, np.flatnonzero(lengths <= limit))


def _validate_tokenizer(tokenizer: Any) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"the {type(tokenizer).__name__} has no chat template; pass the tokenizer of a "
            "chat model, or set tokenizer.chat_template"
        )
    if not hasattr(tokenizer, "get_chat_template"):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}; it must be a transformers tokenizer, "
            "such as processor.tokenizer"
        )
    if getattr(tokenizer, "sanitize_control_tokens", False):
        raise ValueError(
            "tokenizer.sanitize_control_tokens is True, but transformers cannot sanitize rendered "
            "text, so the ids would differ from apply_chat_template's; set it to False, and filter "
            "out the messages that contain control tokens"
        )
    template = str(tokenizer.chat_template)
    if "strftime_now" in template and "macro strftime_now" not in template:
        warnings.warn(
            "the chat template prints the current date, so a run that resumes on another day gets "
            'other input_ids; set tokenizer.chat_template = "{% macro strftime_now(format) %}'
            '01 Jan 2025{% endmacro %}" + tokenizer.chat_template',
            stacklevel=3,
        )


def _find_tokens_by_offset(encoding: Any, start: int, stop: int, text_length: int) -> slice:
    """Return the tokens of `encoding` that overlap the characters from `start` to `stop`."""

    def find_next_token(char_index: int) -> int:
        # Whitespace may belong to no token's offsets.
        tokens = map(encoding.char_to_token, range(char_index, text_length))
        return next((token for token in tokens if token is not None), len(encoding))

    last = find_next_token(stop)
    if last < len(encoding) and encoding.token_to_chars(last)[0] < stop:
        last += 1
    return slice(find_next_token(start), last)


def _take_nested_rows(entries: Mapping[str, Any], index: Index) -> dict[str, Any]:
    return {
        name: _take_nested_rows(x, index) if isinstance(x, Mapping) else take_rows(x, index)
        for name, x in entries.items()
    }
