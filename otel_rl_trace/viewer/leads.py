"""Where on the page each diagnosis's culprits can be seen."""

from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import joined, labelled, process_name
from otel_rl_trace.analysis.results.stuck import JudgedItem
from otel_rl_trace.viewer.results import Lead

_MOST = 5
# For a finding that names no culprit.
_VIEW_OF_CODE = {"run_silent": "now", "rollouts_unfinished": "hotspots", "commonest_error": "hotspots"}


def leads_of(finding: Finding) -> list[Lead]:
    leads = [_lead(finding, culprit) for culprit in finding.culprits[:_MOST]]
    first = finding.evidence.get("first")
    if isinstance(first, JudgedItem) and first.rollout and all(lead.view != "rollout" for lead in leads):
        leads.append(Lead(f"rollout {first.rollout}", "rollout", None, first.rollout))
    if leads or finding.code.endswith("_failed"):
        return leads
    view = _VIEW_OF_CODE.get(finding.code, "refit" if "refit" in finding.code else "steps")
    return [] if view == "now" else [Lead(view.capitalize(), view, None)]


def _lead(finding: Finding, culprit: Culprit) -> Lead:
    if culprit.rollout is not None:
        return Lead(f"rollout {culprit.rollout}", "rollout", None, culprit.rollout)
    process = process_name(None, culprit.host, culprit.pid, culprit.rank)
    step = labelled("step", culprit.step)
    label = joined(", ", process, culprit.stage, labelled("task", culprit.task), step)
    if culprit.version is not None and (process or culprit.step is None):
        return Lead(joined(", ", label, f"version {culprit.version}"), "refit", None, culprit.version)
    if culprit.step is not None:
        return Lead(label, "steps", str(culprit.step))
    first = finding.evidence.get("first")
    if isinstance(first, JudgedItem) and first.train_step is not None:
        return Lead(label, "steps", str(first.train_step))  # where its lane breaks off
    if culprit.stage is None and culprit.task is None:
        return Lead(label, "steps", None)
    return Lead(label, "refit" if (culprit.stage or "").startswith("refit.") else "hotspots", None)
