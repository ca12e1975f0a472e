"""Turns findings, which come again at every look, into one notice when each starts and one when it clears."""

import os
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.finding import Culprit, Finding, Severity

# Findings about what is open are looked for often. Those that compare and count are costly, and seldom.
Pace = Literal["often", "seldom"]

FIRST_HOLD_S = 10.0
_LONGEST_HOLD_S = 3600.0
_UNDECIDED_S = 10.0
_HOLD_GROWTH = 6  # at each relapse, so that a finding that comes and goes soon stays on
_MOST_CULPRITS = 200
_OF_A_DEATH = ("process_dead", "rank_failed", "wait_cannot_end")


class Alert(Struct, kw_only=True):
    """One diagnosis, followed over time."""

    id: str
    run: str | None
    pace: Pace
    code: str
    severity: Severity
    finding: Data  # as it was last announced
    culprits: list[str]
    kind: str  # what another finding must share to count as the same trouble going on
    started_s: float
    state: Literal["unconfirmed", "firing", "cleared"] = "unconfirmed"
    absent_since_s: float | None = None
    hold_s: float = FIRST_HOLD_S  # for how long it must be absent to clear


class Alerts:
    """All that are firing, and those that cleared lately."""

    def __init__(self, known: list[Alert]) -> None:
        self.known = known
        for alert in known:
            # Nobody was looking meanwhile, so that time does not count as absence.
            if alert.state != "cleared":
                alert.absent_since_s = None

    def firing(self) -> list[Alert]:
        return [alert for alert in self.known if alert.state == "firing"]

    def update(
        self, pace: Pace, found: Mapping[str | None, list[Finding]], now_s: float, *, is_last: bool = False
    ) -> list[Alert]:
        """Take one look's findings, by run, and return the alerts to announce."""
        news = []
        seen: set[str] = set()
        for run, findings in found.items():
            serious = [finding for finding in findings if finding.severity != "info"]
            for alert, finding, is_new in self._matched(run, pace, serious, now_s, seen):
                # A statistic that is looked at again and again gets to be wrong once.
                may_fire = pace == "often" or is_last or not is_new
                if _is_undecided(finding) and now_s - alert.started_s < _UNDECIDED_S and not is_last:
                    may_fire = False
                if _note(alert, finding, may_fire):
                    news.append(alert)
        for alert in self.known:
            if alert.pace == pace and alert.id not in seen and _note_absence(alert, now_s, is_last):
                news.append(alert)
        self.known = [alert for alert in self.known if _is_worth_keeping(alert, now_s)]
        return news

    def _matched(
        self, run: str | None, pace: Pace, findings: list[Finding], now_s: float, seen: set[str]
    ) -> Iterator[tuple[Alert, Finding, bool]]:
        """By a culprit in common, or else by kind. The flag says that the alert has only now begun."""
        own = [alert for alert in self.known if alert.run == run and alert.pace == pace]
        unmatched = []
        for finding in findings:
            same = [alert for alert in own if _has_a_culprit_of(alert, finding)]
            if not same:
                unmatched.append(finding)
            for alert in same:
                seen.add(alert.id)
                yield alert, finding, _begins_again(alert, now_s)
        for finding in unmatched:
            kind = _kind(finding)
            alike = next((each for each in own if each.kind == kind and each.id not in seen), None)
            if alike is not None:
                seen.add(alike.id)
                yield alike, finding, _begins_again(alike, now_s)
                continue
            alert = Alert(
                id=os.urandom(6).hex(),
                run=run,
                pace=pace,
                code=finding.code,
                severity=finding.severity,
                finding={},
                culprits=[],
                kind=kind,
                started_s=now_s,
            )
            self.known.append(alert)
            seen.add(alert.id)
            yield alert, finding, True


def _has_a_culprit_of(alert: Alert, finding: Finding) -> bool:
    """The verdict on a hung rollout changes while a heartbeat is late, and it is still the same hang.

    Likewise a process is first seen to fail, and then to die.
    """
    if alert.code in _OF_A_DEATH and finding.code == "process_dead" and finding.culprits:
        first = finding.culprits[0]
        if first.pid is not None and any(
            name.endswith(f"{first.host!r}, {first.pid})") for name in alert.culprits
        ):
            return True
    return any(
        _name(culprit) in alert.culprits
        and (alert.code == finding.code or (alert.pace == "often" and culprit.rollout is not None))
        for culprit in finding.culprits
    )


def _is_undecided(finding: Finding) -> bool:
    """A death that may yet bring the job down, and would then be announced a second time."""
    return finding.severity == "warning" and finding.evidence.get("run_went_on") is False


def _begins_again(alert: Alert, now_s: float) -> bool:
    if alert.state != "cleared":
        return False
    alert.state = "unconfirmed"
    alert.started_s = now_s
    alert.hold_s = min(alert.hold_s * _HOLD_GROWTH, _LONGEST_HOLD_S)
    return True


def _note(alert: Alert, finding: Finding, may_fire: bool) -> bool:
    """Whether the sighting is news."""
    alert.absent_since_s = None
    names = [*map(_name, finding.culprits), *alert.culprits]
    alert.culprits = list(dict.fromkeys(names))[:_MOST_CULPRITS]
    is_worse = finding.severity == "critical" and alert.severity != "critical"
    if not (is_worse if alert.state == "firing" else may_fire):
        return False
    alert.state = "firing"
    alert.code = finding.code
    alert.severity = finding.severity
    alert.finding = msgspec.to_builtins(finding, enc_hook=str)
    return True


def _note_absence(alert: Alert, now_s: float, is_last: bool) -> bool:
    """Whether it is news that the alert has cleared."""
    if alert.absent_since_s is None:
        alert.absent_since_s = now_s
    if alert.state == "unconfirmed" and alert.finding:
        alert.state = "cleared"
    if alert.state != "firing" or not (is_last or now_s - alert.absent_since_s >= alert.hold_s):
        return False
    alert.state = "cleared"
    return True


def _is_worth_keeping(alert: Alert, now_s: float) -> bool:
    if alert.state == "firing" or alert.absent_since_s is None:
        return True
    return alert.state == "cleared" and now_s - alert.absent_since_s < alert.hold_s + _LONGEST_HOLD_S


def _name(culprit: Culprit) -> str:
    """Without the step and the version, which move on while the cause stays."""
    return repr((culprit.rollout, culprit.stage, culprit.task, culprit.rank, culprit.host, culprit.pid))


def _kind(finding: Finding) -> str:
    """Rollouts that are late one after another in one stage are one trouble. Two processes are two."""
    first = next(iter(finding.culprits), Culprit())
    if first.rollout is not None:
        first = Culprit(stage=first.stage)
    return f"{finding.code} {_name(first)}"
