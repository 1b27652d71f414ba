"""Resolves path arguments, and redacts the credentials of URLs in text and in exceptions.

core-runner and io-petastorm-adaptor hold identical copies of this module.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

_MASK = "***"
_URL_PREFIX = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*://")
_FILE_URL_PREFIX = re.compile(r"file:(//(localhost(?=/))?|(?=/))")  # Hadoop writes "file:/path".
_COLLAPSED_URL_PREFIX = re.compile(r"(s3[an]?|gs|gcs|az|abfss?|wasbs?|hdfs|hf|https?|memory):/")

# A user name may be an email address. Digits before "/" are a port, which no S3 bucket has.
_USER = r"(?:(?:(?<=s3://)|(?<=s3[an]://))[^\s/:]*:|[^\s/:\[]*:(?!\d+/))"
# A password may contain unescaped "/" and "@", as AWS secret keys do.
_USER_AND_PASSWORD = rf"{_USER}[^\s@]*(?:@[^\s/?@]*)*(?=@)"
# In other schemes, a user name without a password is a container or an account, not a token.
_HTTP_TOKEN = r"(?:(?<=http://)|(?<=https://))[^\s/?@]+(?=@)"
_USER_INFO = re.compile(rf"(?:(?<=:/)|(?<=://)){_USER_AND_PASSWORD}|{_HTTP_TOKEN}")
# Outside HTTP, "?" without "name=" is a glob wildcard. Trailing punctuation belongs to the message.
_QUERY = re.compile(
    r"""(https?://?[^\s?#'"]*[?#]|/[^\s?'"/]*\?(?=[\w-]+=))[^\s'"<>]*[^\s'"<>.,:;)]"""
)


def is_url(location: str) -> bool:
    """Return whether `location` is a URL with a scheme other than `file`."""
    return bool(_URL_PREFIX.match(location)) and not _FILE_URL_PREFIX.match(location)


def resolve_location(location: str | os.PathLike[str], parameter_name: str = "path") -> Path | str:
    """Return the absolute `Path` of a local path or `file:` URL, and any other URL as a string.

    A path that exists is taken literally. Otherwise a leading `~` is expanded, and the `%` escapes
    of a `file:` URL are decoded. Symbolic links are resolved only as far as `..` requires.

    Raises:
        ValueError: If `location` is empty, or is a URL whose `//` `pathlib.Path` has collapsed.
    """
    text = os.fspath(location)
    if is_url(text):
        return text if "?" in text or text.endswith("://") else text.rstrip("/")
    file_prefix = _FILE_URL_PREFIX.match(text)
    path = text[file_prefix.end() :] if file_prefix else text
    if not path:
        raise ValueError(f"{parameter_name} is {text!r}; pass '.' for the working directory")
    if not os.path.lexists(path):
        if _COLLAPSED_URL_PREFIX.match(text):
            raise ValueError(
                f"{parameter_name} {redact_text(text)!r} looks like a URL that has lost a slash, "
                "which pathlib.Path removes; pass the URL as a string"
            )
        # Unlike `Path.expanduser`, this keeps "~name" if there is no such user.
        path = os.path.expanduser(unquote(path) if file_prefix else path)  # noqa: PTH111
    absolute_path = Path(path).absolute()
    prefix, separator, suffix = f"{absolute_path.as_posix()}/".rpartition("/../")
    return Path(prefix + separator).resolve() / suffix if separator else absolute_path


def redact_text(text: object, *urls: object) -> str:
    """Return `str(text)` with the user information and the query of every URL in it masked.

    The credentials of `urls` are also masked where they appear without the rest of their URL.

    Examples:
        >>> redact_text("cannot read https://user:password@host/a.parquet?sig=abc: timeout")
        'cannot read https://***@host/a.parquet?***: timeout'
        >>> redact_text("no such key: /user:password@host/a", "ftp://user:password@host/a")
        'no such key: /***@host/a'
    """
    redacted = str(text)
    secrets = {secret for url in urls for secret in _find_secrets(str(url))}
    for secret in sorted(secrets, key=len, reverse=True):
        redacted = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, redacted)
    return _QUERY.sub(rf"\1{_MASK}", _USER_INFO.sub(_MASK, redacted))


def redact_exception(error: BaseException, *urls: object) -> BaseException:
    """Apply `redact_text` to `error` and to its chained exceptions, in place where possible.

    Returns `error`, unless its class builds the message from other attributes than `args`. The
    result is then a new instance of its nearest built-in base class, with the same traceback.
    """
    results: dict[int, BaseException] = {}

    def redact_chain(original: BaseException) -> BaseException:
        if id(original) not in results:
            result = results[id(original)] = _redact_message(original, urls)
            suppress_context = original.__suppress_context__
            for attribute in ("__cause__", "__context__"):
                if (chained := getattr(original, attribute)) is not None:
                    setattr(result, attribute, redact_chain(chained))
            result.__suppress_context__ = suppress_context
        return results[id(original)]

    return redact_chain(error)


@contextmanager
def redact_errors(*urls: object) -> Iterator[None]:
    """Apply `redact_exception` to an exception that the block raises."""
    try:
        yield
    except Exception as error:
        redacted = redact_exception(error, *urls)
        if redacted is error:
            raise
        context = redacted.__context__
        try:
            raise redacted
        finally:
            redacted.__context__ = context  # `raise` has set it to the unredacted `error`.


def _find_secrets(url: str) -> set[str]:
    """Return the user information, password and query of `url`, as written and decoded."""
    # Whitespace ends a URL in a message, but not here: a key read from a file may end in a newline.
    unbroken_url = re.sub(r"\s", "_", url)
    secrets = {url[match.end(1) :] for match in _QUERY.finditer(unbroken_url)}
    for match in _USER_INFO.finditer(unbroken_url):
        user_info = url[match.start() : match.end()]
        secrets |= {user_info, user_info.partition(":")[2]}
    return (secrets | set(map(unquote, secrets))) - {""}


def _redact_message(error: BaseException, urls: tuple[object, ...]) -> BaseException:
    def redact_value(value: object) -> object:
        return redact_text(value, *urls) if isinstance(value, str) else value

    def is_redacted() -> bool:
        return all(redact_text(text, *urls) == text for text in (str(error), repr(error)))

    if notes := getattr(error, "__notes__", None):
        notes[:] = map(redact_value, notes)
    if is_redacted():
        return error
    error.args = tuple(map(redact_value, error.args))
    for attribute in ("strerror", "filename", "filename2") if isinstance(error, OSError) else ():
        if (value := getattr(error, attribute)) is not None:
            setattr(error, attribute, redact_value(value))
    if is_redacted():
        return error
    # The constructors of Unicode errors and exception groups take more than a message.
    base_class = next(
        one
        for one in type(error).__mro__
        if one.__module__ == "builtins" and not re.search("Unicode|Group", one.__name__)
    )
    replacement: BaseException = base_class(redact_text(f"{type(error).__name__}: {error}", *urls))
    return replacement.with_traceback(error.__traceback__)
