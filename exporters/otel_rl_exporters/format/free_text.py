"""Blanks the free text in an error message, such as a model's response or a command's arguments.

Short keys, paths, numbers and the system's own phrases stay. Every pattern is linear in the text.
"""

import errno
import os
import re
from collections.abc import Iterable
from http import HTTPStatus

from otel_rl_exporters.format.credentials import BLANK

_MAX_PHRASES = 3
_MAX_QUOTES = 100
_CONTEXT_CHARS = 80

# Commands, as `subprocess` words them
_COMMAND_START = "Command '"
_COMMAND_ENDS = ("' returned non-zero exit status ", "' died with ", "' timed out after ")
_PROGRAM = re.compile(r"""(?:[\[(](?:\w{0,20}Path\()?b?["'])?([\w./+-]{1,200})(?=[\s"']|\Z)""", re.ASCII)

# Quotes. One between two letters is an apostrophe.
_MARK = re.compile(
    r"""(?:(?<!\w)|(?<=\b[bfru])(?!'(?:s|t|ll|re|ve|d|m)\b[^'])|(?<=[^\x00-\x7f]))["']|["'](?!\w)"""
)
_OPENS = re.compile(r"""(?<![\w.!?)\]}$*])["']|(?<=\b[bfru])["']|(?<=[^\x00-\x7f])["']""")
_QUOTED = {
    mark: re.compile(rf"{mark}((?:[^{mark}\\]|\\.|(?<=[A-Za-z]){mark}(?=[A-Za-z]))*){mark}", re.DOTALL)
    for mark in "'\""
}
_AFTER_A_QUOTE = re.compile(r"[\s,.;:!?)\]}>=]|[^\x00-\x7f]|\Z")
_POSSESSIVE = re.compile(r"(?<=s'),? [A-Za-z]")
_OTHER_QUOTES = re.compile(
    r"(```|'''|\"\"\").*?(?:\1|\Z)|\u201c[^\u201d]*\u201d?|\u2018(?:[^\u2019]|\u2019(?=\w))*\u2019?"
    r"|\u300c[^\u300d]*\u300d?|\u00ab[^\u00bb]*\u00bb?|`[^`]*`",
    re.DOTALL,
)
_MAX_WORDS_OF_CODE = 3  # libraries put their options in backticks

# What may stay between quotes
_KEY = re.compile(
    r"[\w<>:*-]{0,40}|(?=.{0,200}\Z)[\w<>:*@~$=+\[\]-]{0,64}(?:[./][\w<>:*@~$=+\[\]-]{0,64})+"
    r"|[\d\[\](), -]{1,60}",
    re.ASCII,
)
_ALWAYS_KEPT = re.compile(
    r"[^\w\s]{0,3}|[\w./+-]{1,200} \*\*\*|[a-z][a-z0-9+.]{0,20}://[!-~]{1,500}", re.ASCII
)
_BEFORE_A_NAME = re.compile(
    r"(?i)(?:\b(?:keys?|attribute|arguments?|parameter|field|column|named?|module|class|type|host|file"
    r"|directory|function|method|tool|task)"
    r"|(?:Key|Attribute|Type|Name|Import|NotFound|UnboundLocal)Error\)?:.*)[ =:(\[]*\Z"
)
_PARSING = r"convert|literal|pars(?:e|ing)|sympif|time data|isoformat"
_OF_A_PARSER = re.compile(rf"(?i){_PARSING}")
_BEFORE_A_VALUE = re.compile(
    rf"(?i){_PARSING}|assert|(?<![a-z/])(?:expression|string|got\b|input\b|response|completion|output|answer"
    r"|prompt|content|text|prediction|solution)"
)
_AFTER_A_VALUE = re.compile(r" (?:is not (?:in list|a valid|of type|one of)|does not match)")
_AFTER_A_NAME = re.compile(r" (?:object|codec)\b")

# Free text without quotes
_PYDANTIC_INPUT = re.compile(r"(?<=\binput_value=).*?(?=, input_type=\w+\]$|$)", re.MULTILINE)
_SOURCE_LINES = re.compile(r'(", line \d{1,9}, in \S{1,200})(?:\n {4}(?! *File ").*)+')
_ABOVE_A_CARET = re.compile(r"(?<=\n)( *)[^\s^~].*(?=\n[ ~]*\^[~^]*$)", re.MULTILINE)
_CARETS = re.compile(r"\n[ ~]*\^[~^]*$", re.MULTILINE)
_LABELLED = re.compile(
    r"(?i)(?<![a-z])((?:response|completion|output|answer|prompt|content|text|prediction|solution|body|stdout|stderr)"
    r"(?:_(?:str|text))?(?: was| is)?(?::\s+|=)|(?<=\n)On instance.{0,100}:\n)"
    r"(?!\s|b?[\"']|\d{1,9}(?:\)|, \w+[:=]))(.+)",
    re.DOTALL,
)
_CODE_NAME = re.compile(r"\b(?:\w{1,40}(?:\.\w{1,40})+|\w{1,40}(?=\()|None|True|False|nan|inf)\b", re.ASCII)
_HAS_WORDS = re.compile(r"[^\W\d]")

_ERRNOS = "ECONNREFUSED ECONNRESET ECONNABORTED ETIMEDOUT EPIPE EHOSTUNREACH ENETUNREACH ENOSPC EMFILE ENOMEM"
_PHRASES = (
    *(os.strerror(getattr(errno, name)) for name in _ERRNOS.split()),
    *(f"{status.value} {status.phrase}" for status in HTTPStatus if status >= 300),
    *(status.phrase for status in HTTPStatus if status >= 400 and " " in status.phrase),
    "Connection aborted",
    "Connection broken",
    "Connection closed",
    "Remote end closed connection",
    "Name or service not known",
    "Temporary failure in name resolution",
    "certificate verify failed",
    "Deadline Exceeded",
    "Rate limit",
    "maximum context length",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA Error: out of memory",
    "out of memory",
    "Read timed out",
    "Timed out",
    "timed out",
)
_CODE = re.compile(r"\[Errno -?\d{1,4}\]|\b(?:HTTP|[Ss]tatus|[Cc]ode)[ :=]{1,2}[1-5]\d\d\b")
_LEADING_STATUS = re.compile(r"(?:[1-5]\d\d )?")


def blank_arguments(text: str) -> str:
    """Of a failed command, keep the program and how it ended. It is quick on text of any length."""
    start = text.find(_COMMAND_START) + len(_COMMAND_START)
    if start < len(_COMMAND_START):
        return text
    end = max(text.rfind(ending, start) for ending in _COMMAND_ENDS)
    if end < 0:
        return text
    program = _PROGRAM.match(text, start, end)
    if program and program[0] == text[start:end]:
        return text
    return text[:start] + (f"{program[1]} {BLANK}" if program else BLANK) + text[end:]


def blank_free_text(text: str) -> str:
    """`text` without what it quotes, and without what follows a label such as `response:`."""
    if "input_value=" in text:
        text = _PYDANTIC_INPUT.sub(BLANK, text)
    text = _SOURCE_LINES.sub(r"\1", text)  # of a traceback in the message, as in Ray's
    if "^" in text:
        text = _CARETS.sub("", _ABOVE_A_CARET.sub(rf"\1{BLANK}", text))
    text = _blank_quotes(text)
    text = _OTHER_QUOTES.sub(_without_other_quote, text)
    return _LABELLED.sub(_without_labelled, text)


def blank_inserted(text: str, constants: Iterable[str]) -> str:
    """Blank the prose in `text` that is not among `constants`, the strings of the code that made it."""
    known = sorted({each for each in constants if each.strip() and each in text}, key=len, reverse=True)
    # A short constant may be in the inserted text by chance, so it counts only at the start.
    choices = [
        re.escape(each) if " " in each and len(each) > 4 else rf"\A{re.escape(each)}" for each in known
    ]
    parts = re.split(f"({'|'.join(choices)})", text) if known else [text]
    for index in range(0, len(parts), 2):
        part = parts[index]
        is_one_word = part.isascii() and len(part.split()) == 1
        if not is_one_word and _HAS_WORDS.search(_CODE_NAME.sub("", part)):  # shapes and numbers stay
            parts[index] = _summary(part)
    return "".join(parts)


def _blank_quotes(text: str) -> str:
    quotes: list[tuple[re.Match[str], str]] = []  # each with what stays of it
    position = 0
    while found := _MARK.search(text, position):
        position = found.end()
        opens = _OPENS.match(text, found.start())
        quoted = _QUOTED[found[0]].match(text, found.start()) if opens else None
        if quoted and len(quotes) < _MAX_QUOTES and _AFTER_A_QUOTE.match(text, quoted.end()):
            shown = _shown(text, quoted)
            if shown == quoted[1] or not _may_be_a_possessive(text, quoted.end()):
                quotes.append((quoted, shown))
                position = quoted.end()
                continue
        # The quotes do not pair up, so there is no telling where the quoted text ends.
        start = _where_unpaired_text_begins(text, found, quotes, bool(opens))
        if start is not None:
            rest = BLANK if _follows_a_parser(text, start) else _summary(text[start:])
            return _replaced(text[:start], quotes) + found[0] + rest + found[0]
    return _replaced(text, quotes)


def _may_be_a_possessive(text: str, end: int) -> bool:
    return _POSSESSIVE.match(text, end) is not None and not _AFTER_A_VALUE.match(text, end)


def _where_unpaired_text_begins(
    text: str, mark: re.Match[str], quotes: list[tuple[re.Match[str], str]], opens: bool
) -> int | None:
    """None if `mark` is only an apostrophe or an inch sign."""
    earlier = [(quoted, shown) for quoted, shown in quotes if quoted[0][0] == mark[0]]
    for quoted, shown in earlier:
        if shown != quoted[1]:
            return quoted.start()
    if opens:
        return mark.start()
    if _POSSESSIVE.match(text, mark.end()) or text[mark.start() - 1].isdigit():
        return None
    if earlier:
        return earlier[-1][0].start()
    # Older releases kept only the last line of a trial's error.
    return 0 if mark.end() == len(text) and ": " not in text else None


def _replaced(text: str, quotes: list[tuple[re.Match[str], str]]) -> str:
    parts = []
    done = 0
    for quoted, shown in quotes:
        if quoted.end() <= len(text):
            parts += [text[done : quoted.start(1)], shown]
            done = quoted.end(1)
    return "".join(parts) + text[done:]


def _shown(text: str, quoted: re.Match[str]) -> str:
    """What stays of one quotation."""
    content = quoted[1]
    if _ALWAYS_KEPT.fullmatch(content):
        return content
    if not _KEY.fullmatch(content):
        return BLANK if _follows_a_parser(text, quoted.start()) else _summary(content)
    before = _before(text, quoted.start())
    is_a_value = _BEFORE_A_VALUE.search(before) or _AFTER_A_VALUE.match(text, quoted.end())
    is_a_dicts_key = before.endswith(("{", ", ")) and text.startswith(": ", quoted.end())
    if not is_a_value or is_a_dicts_key or _AFTER_A_NAME.match(text, quoted.end()):
        return content
    return content if _BEFORE_A_NAME.search(before) else BLANK


def _follows_a_parser(text: str, position: int) -> bool:
    """Whether the words before say that what comes is data, as in "could not convert string to float"."""
    return _OF_A_PARSER.search(_before(text, position)) is not None


def _before(text: str, position: int) -> str:
    return text[max(position - _CONTEXT_CHARS, 0) : position].rpartition("\n")[2]


def _summary(text: str) -> str:
    """A blank, and the phrases of the system or of HTTP that were in `text`: libraries quote their causes."""
    if text.removesuffix(".") in _PHRASES:
        return text
    found = [phrase for phrase in _PHRASES if phrase in text]
    whole = [phrase for phrase in found if not any(phrase in other for other in found if other != phrase)]
    return " ".join([BLANK, *_CODE.findall(text)[:1], *whole[:_MAX_PHRASES]])


def _without_other_quote(quoted: re.Match[str]) -> str:
    text = quoted[0]
    if quoted[1]:
        return BLANK
    if _KEY.fullmatch(text[1:-1]) or (text[0] == "`" and len(text.split()) <= _MAX_WORDS_OF_CODE):
        return text
    return BLANK


def _without_labelled(found: re.Match[str]) -> str:
    label: str = found[1]
    rest: str = found[2]
    if not _HAS_WORDS.search(rest) or rest in _PHRASES:
        return found[0]
    status: str = _LEADING_STATUS.findall(rest[:4])[0]
    return label + status + _summary(rest[len(status) :])
