"""`ChatTokenizer` beside `apply_chat_template` alone, which computes no labels.

The tokenizer is that of SmolLM2, whose template does not mark the assistant's turns. The messages
are pieces of the source of Python's standard library.
"""

import sysconfig
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from transformers import AutoTokenizer

from collation_facade import ChatTokenizer
from harness import OURS, Result, main, time_contenders

MESSAGE_COUNT, BATCH_SIZE = 4096, 256


def create_batches(answer_count, message_length):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)
    starts = range(0, len(text) - message_length, message_length)
    contents = islice(
        cycle(text[start : start + message_length] for start in starts), MESSAGE_COUNT
    )
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": content}
        for index, content in enumerate(contents)
    ]
    chats = [messages[i : i + 2 * answer_count] for i in range(0, MESSAGE_COUNT, 2 * answer_count)]
    return [chats[i : i + BATCH_SIZE] for i in range(0, len(chats), BATCH_SIZE)]


def tokenize_batches(tokenize, batches):
    for chats in batches:
        tokenize(chats)


def measure_chats():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat_tokenizer = ChatTokenizer(tokenizer)
    functions = {
        OURS: lambda chats: chat_tokenizer({"messages": chats}),
        "apply_chat_template": tokenizer.apply_chat_template,
    }
    for answer_count, message_length in (1, 600), (4, 600), (32, 100):
        batches = create_batches(answer_count, message_length)
        seconds = time_contenders(
            {name: partial(tokenize_batches, x, batches) for name, x in functions.items()}
        )
        yield Result(
            f"ChatTokenizer, {2 * answer_count} messages of {message_length} characters per chat",
            "messages/s",
            {name: MESSAGE_COUNT / value for name, value in seconds.items()},
            target=0.8,
        )


if __name__ == "__main__":
    main(measure_chats)
