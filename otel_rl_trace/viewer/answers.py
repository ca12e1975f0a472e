"""Keeps a page's refresh quick on a large run, by working its next answer out in the background."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.viewer.views import Views

_QUICK_S = 0.15
_MOST_KEPT = 32
_Question = tuple[str, str, str]


class _Kept(NamedTuple):
    answer: Row
    at_s: float
    took_s: float


class Answers:
    """A view that is quick, or that nobody is watching, is worked out when it is asked for."""

    def __init__(self, views: Views) -> None:
        self._views, self._background = views, ThreadPoolExecutor(1)
        self._kept: dict[_Question, _Kept] = {}
        self._coming: set[_Question] = set()

    def get(self, name: str, scope: str, argument: str) -> Row:
        question = name, scope, argument
        kept = self._kept.get(question)
        watched_s = 2 * self._views.settings.refresh_interval_s + 1
        if (
            kept is None
            or kept.took_s < _QUICK_S
            or time.monotonic() - kept.at_s > watched_s + 3 * kept.took_s
        ):
            return self._work_out(question)
        # Rest as long as the work took, so that the viewer never keeps a core busy.
        if question not in self._coming and time.monotonic() - kept.at_s > kept.took_s:
            self._coming.add(question)
            self._background.submit(self._work_out, question)
        return kept.answer

    def _work_out(self, question: _Question) -> Row:
        began = time.monotonic()
        try:
            answer = self._views.get(*question)
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            self._kept[question] = _Kept(answer, time.monotonic(), time.monotonic() - began)
            return answer
        finally:
            self._coming.discard(question)
