"""Where on the page each diagnosis's culprits can be seen."""

from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import joined, labelled, process_name, rollout_name
from otel_rl_trace.analysis.results.stuck import JudgedItem
from otel_rl_trace.viewer.results import Lead

_MOST = 5
# For a finding that names no culprit.
_VIEW_OF_CODE = {"run_silent": "now", "rollouts_unfinished": "hotspots", "commonest_error": "hotspots"}


def refit_name(version: str | None, backend: object) -> str:
    """Two backends may each have a version of one name."""
    return joined("/", version, backend if isinstance(backend, str) else None)


def leads_of(finding: Finding) -> list[Lead]:
    """Its culprits, and then its moment."""
    moment = [] if finding.since_s is None else [Lead("Timeline", "timeline", None, f"{finding.since_s:.3f}")]
    return _culprits(finding) + moment


def _culprits(finding: Finding) -> list[Lead]:
    leads = [_lead(finding, culprit) for culprit in finding.culprits[:_MOST]]
    first = finding.evidence.get("first")
    if isinstance(first, JudgedItem) and first.rollout and all(lead.view != "rollout" for lead in leads):
        leads.append(Lead(f"rollout {rollout_name(first.rollout)}", "rollout", None, first.rollout))
    if leads or finding.code.endswith("_failed"):
        return leads
    view = _VIEW_OF_CODE.get(finding.code, "refit" if "refit" in finding.code else "steps")
    return [] if view == "now" else [Lead(view.capitalize(), view, None)]


def _lead(finding: Finding, culprit: Culprit) -> Lead:
    if culprit.rollout is not None:
        return Lead(f"rollout {rollout_name(culprit.rollout)}", "rollout", None, culprit.rollout)
    process = process_name(None, culprit.host, culprit.pid, culprit.rank)
    step = labelled("step", culprit.step)
    label = joined(", ", process, culprit.stage, labelled("task", culprit.task), step)
    if culprit.version is not None and (process or culprit.step is None):
        name = refit_name(culprit.version, finding.evidence.get("backend"))
        return Lead(joined(", ", label, f"version {culprit.version}"), "refit", None, name)
    if culprit.step is not None:
        return Lead(label, "steps", str(culprit.step))
    first = finding.evidence.get("first")
    if isinstance(first, JudgedItem) and first.train_step is not None:
        return Lead(label, "steps", str(first.train_step))  # where its lane breaks off
    if culprit.engine is not None:
        return Lead(f"the engine at {culprit.engine}", "timeline", None)
    if culprit.stage is None and culprit.task is None:
        return Lead(label, "steps", None)
    return Lead(label, "refit" if (culprit.stage or "").startswith("refit.") else "hotspots", None)
