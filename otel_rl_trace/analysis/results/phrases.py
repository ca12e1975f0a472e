"""Numbers and processes as people read them."""

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ORDINARY_WORDS = {"rollout", "episode", "group", "step", "turn", "task", "run", "job", "call", "work"}


def printable(value: object) -> str:
    """As text, with what a terminal would act on escaped."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def seconds(value: float) -> str:
    size = abs(value)
    if size == 0:
        return "0"
    if size < 0.001:
        return f"{value * 1e6:.0f} us"
    if size < 0.00995:
        return f"{value * 1e3:.1f} ms"
    if size < 0.9995:
        return f"{value * 1e3:.0f} ms"
    if size < 9.995:
        return f"{value:.2f} s"
    if size < 120:
        return f"{value:.1f} s"
    if size < 7200:
        return f"{value / 60:.1f} min"
    return f"{value / 3600:.1f} h"


def whole(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    return f"{share * 100:.0f}%" if share >= 0.01 or share == 0 else "<1%"


def count_of(count: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 span` or `1,200 spans`."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 100 else f"{ratio:,.0f}x"


def labelled(label: str, value: object) -> str:
    """Such as `rank 3`, or nothing if the value is not known."""
    return "" if value is None else f"{label} {value}"


def joined(separator: str, *parts: str | None) -> str:
    """The parts that say something, with `separator` between them."""
    return separator.join(filter(None, parts))


def process_name(actor: str | None, host: str | None, pid: int | None, rank: int | None = None) -> str:
    """Such as `rank 3, RolloutWorker (node7, pid 41)`, from whatever is known."""
    who = joined(", ", labelled("rank", rank), actor)
    where = joined(", ", host, labelled("pid", pid))
    if who and where:
        return f"{who} ({where})"
    return who or where


def rollout_name(rollout: str | None) -> str:
    """A rollout's id for a sentence: `math:5`, or the uid alone if it has no task. `show` takes both."""
    return str(rollout).removeprefix("unknown:") or str(rollout)


def stage_name(stage: str | None, *, opens: bool = False) -> str:
    """A stage for a sentence. A name that would read as an ordinary word, as in `in rollout`, is marked."""
    if stage not in _ORDINARY_WORDS:
        return str(stage)
    return f'{"The" if opens else "the"} stage "{stage}"'


def brief(text: str | None, limit: int = 140) -> str:
    """A message on one line."""
    line = " ".join((text or "no message").split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def cause_of(error: Exception) -> str:
    """What went wrong, on one line and without an error's number."""
    return brief(getattr(error, "strerror", None) or str(error), 300)


def listed(names: list[str], most: int = 4) -> str:
    """Such as `a, b and c`, or `a, b, c, d and 5 more`."""
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return joined(" and ", ", ".join(names[:-1]), *names[-1:])


def hours(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.3f}"
