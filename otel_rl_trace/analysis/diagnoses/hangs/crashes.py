"""What died first, how, and what fell with it."""

import re
import signal
from contextlib import suppress

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import gpu_memory, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.aftermath import DeadThread
from otel_rl_trace.analysis.graph.edges.crashes import Crashed, is_settled
from otel_rl_trace.analysis.graph.waits import Node, Work
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Severity
from otel_rl_trace.analysis.results.phrases import (
    brief,
    count_of,
    joined,
    labelled,
    listed,
    seconds,
    size,
    stage_name,
)
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import SERVERS_ERROR, Cascade, Manner, manner_of
from otel_rl_trace.analysis.tables.endings import Ending
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.moments import relaunched_s
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.process_states import lives
from otel_rl_trace.analysis.tables.producers import Failure
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel

PROCESS_DEAD = declare(
    "process_dead",
    "crash",
    meaning="A process died. The finding names the first to fail, its error or signal, and what failed after "
    "it; the advice depends on how it died. It is critical while it stops the run, and a warning "
    "once the run has gone on without it.",
    example="Rank0 (node1, pid 1000) died of KeyError: 'answer'. After that, Rank1 (node1, pid 1001) failed "
    "with BrokenPipeError and Rank2 (node1, pid 1002) was ended by SIGTERM. The job has ended.",
    advice="Fix this error. The later failures are only its consequences.",
)
THREAD_DEAD = declare(
    "thread_dead",
    "crash",
    meaning="An exception ended a thread or an asyncio task outside any rollout. It is a warning if "
    "something overdue may be waiting for it.",
    example='The thread "feeder" of the process (node1, pid 1000) died of OSError: [Errno 5] Input/output '
    "error. Step 5 has waited in wait_for_batch for 15.8 min, probably for it.",
    advice="Fix this error. When a thread fails, it should end the job or tell those that wait for it.",
)

_DEFAULT_NAME = re.compile(r"(Fork|ForkServer|Spawn)?Process-[\d:]+|python[\d.]*")
_EXIT_CODE = re.compile(r"(?i)^SystemExit|(exit(ed with)?|return) ?(code|status)\W{0,3}\d+\W*$")
_DEAD_ACTOR = re.compile(r"class_name: (?P<name>\S+).*?\spid: (?P<pid>\d{1,9})", re.DOTALL)


def crashed(found: Causes, nodes: list[Crashed]) -> Cause:
    """The latest of those that are alike speaks for them."""
    model = found.graph.model
    node = min(nodes, key=lambda each: each.stood_s)
    cascade = node.cascade
    first = cascade.first
    lost = [item for item in open_items(model) if item.writer == first.writer and not item.explained]
    stack = (first.raised and first.raised.stack) or first.stack
    text = f"{headline(model, cascade)}."
    shortage = None
    if re.search(gpu_memory.OUT_OF_MEMORY, first.error or "") and not _is_a_servers(first):
        writer = cascade.origin.writer if cascade.origin else first.writer
        shortage = gpu_memory.shortage(model, writer, first.error or "", cascade.began_s)
        text = joined(" ", text, shortage.text)
    if first.reason:
        text += f" Ray says: {brief(first.reason, 300).rstrip('.')}."
    if lost:
        stack = stack or open_stacks(model).get(lost[0].span)
        who = (
            wording.name_of(lost[0])
            if len(lost) == 1
            else count_of(len(lost), "rollout" if lost[0].rollout else "span")
        )
        stages = wording.stages_of(lost)
        last_seen = "" if first.raised or first.stack else wording.at(stack)
        text += f" {wording.capitalised(who)} {'was' if len(lost) == 1 else 'were'} in {stages}{last_seen}."
    text = joined(" ", text, _consequences(model, cascade), _outcome(cascade))
    if len(nodes) > 1:
        text += f" {count_of(len(nodes) - 1, 'other process', 'other processes')} died before it."
    waiters = _waiting(found, node)
    if phases := [
        work for work in waiters if not work.item.rollout and work.item.writer not in cascade.writers
    ]:
        text += _phase_waits(found, phases[0]) * (not cascade.ended_the_job)
    is_present = not cascade.went_on and (cascade.ended_the_job or bool(waiters))
    severity: Severity = "critical" if is_present else "warning"
    return Cause(
        code=PROCESS_DEAD.name,
        severity="info" if cascade.is_past or not is_settled(node) else severity,
        name=_name(model, first),
        text=text,
        advice=(shortage.advice if shortage else _advice(first))
        + " The later failures are only its consequences." * bool(_consequences(model, cascade)),
        culprits=[_culprit(model, each.cascade) for each in [node, *(set(nodes) - {node})][:MOST_NAMED]],
        stalled_s=node.stood_s if is_present else None,
        since_s=cascade.began_s,
        until_s=relaunched_s(model, cascade.began_s) if cascade.is_past else None,
        ended_the_job=cascade.ended_the_job,
        certain=not first.vanished,
        verdict="process dead",
        stack=stack,
        evidence={
            "process": lives(model).get(first.writer or ""),
            "error": first.error,
            "run_went_on": cascade.went_on,
            "exit_code": first.code,
            "signal": first.signal,
            "out_of_memory": first.out_of_memory,
            "consequences": [f"{_name(model, each)} {_how(each)}" for each in cascade.later[:MOST_NAMED]],
        },
    )


def headline(model: TraceModel, cascade: Cascade) -> str:
    """Who died, of what and where, with no full stop."""
    first = cascade.first
    origin = cascade.origin
    name = _name(model, first)
    is_remote = origin is not None and origin.writer != first.writer and not _dead_actor(first)
    if origin is not None and is_remote and origin.writer in processes(model):
        source = wording.capitalised(wording.described(processes(model)[origin.writer], origin.rank))
        error = wording.failure(model, origin.span, origin.error)
        return f"{source} raised {error}{_during(origin)}. Nothing caught it, and it ended {name}"
    if actor := _dead_actor(first):
        death = f"The actor {actor['name']} (pid {actor['pid']}) died{_why(first)}"
        return f"{death}. That ended {name}{_place(first)}"
    life = lives(model).get(first.writer or "")
    growth = life.growth if life and first.error is None else None
    return joined(" ", wording.capitalised(name), _how(first), growth) + _place(first) + _during(origin)


def _dead_actor(ending: Ending) -> re.Match[str] | None:
    """One that is not traced, of which there is only Ray's word to its caller."""
    return _DEAD_ACTOR.search(ending.error or "")


def _why(ending: Ending) -> str:
    because = re.search(r"The actor is dead (because [^.\n]+)", ending.error or "")
    return f" {because[1]}" if because else ""


def _name(model: TraceModel, ending: Ending) -> str:
    process = processes(model).get(ending.writer) if ending.writer else None
    name = None if _DEFAULT_NAME.fullmatch(ending.name or "") else ending.name
    if process is not None and (process.actor or process.title or process.rank is not None or not name):
        return wording.described(process)
    where = joined(", ", ending.host, labelled("pid", ending.pid))
    return joined(" ", "the process", name, f"({where})")


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def _is_a_servers(ending: Ending) -> bool:
    return re.search(SERVERS_ERROR, ending.error or "") is not None


def _how(ending: Ending) -> str:
    if ending.out_of_memory:
        limit = f" (its limit is {size(ending.limit_bytes)})" if ending.limit_bytes else ""
        return f"was {'probably ' * ending.vanished}killed by the kernel for lack of memory{limit}"
    if re.search(gpu_memory.OUT_OF_MEMORY, ending.error or ""):
        return "died when the server that it called " * _is_a_servers(ending) + "ran out of GPU memory"
    if ending.error is not None:
        return f"died of {brief(ending.error).rstrip('.')}"
    if ending.signal is not None:
        verb = "was killed by" if ending.signal == signal.SIGKILL else "crashed with"
        return (
            f"{'was ended by' if manner_of(ending) is Manner.ASKED else verb} {_signal_name(ending.signal)}"
        )
    if ending.code is not None:
        return f"exited with code {ending.code}"
    return "died" if ending.reason else "disappeared, and was probably killed"


def _place(ending: Ending) -> str:
    raised = ending.raised
    if raised is None:
        return wording.at(ending.stack)
    cause = (
        f", caused by {brief(raised.cause).rstrip('.')}{wording.at(raised.cause_stack)}"
        if raised.cause
        else ""
    )
    return wording.at(raised.stack) + cause


def _during(origin: Failure | None) -> str:
    if origin is None:
        return ""
    return f", in {joined(' of ', stage_name(origin.stage), labelled('step', origin.train_step))}"


def _consequences(model: TraceModel, cascade: Cascade) -> str:
    first = cascade.first

    def fate(ending: Ending) -> str:
        manner = manner_of(ending)
        if manner is Manner.OWN and ending.error and _place(ending) == _place(first):
            return "failed in the same way"
        if manner in (Manner.LOST_A_PEER, Manner.TIMED_OUT) and ending.error:
            return f"failed with {ending.error.partition(':')[0]}"
        return "ended" if manner is Manner.VANISHED else _how(ending)

    later = [each for each in cascade.later if manner_of(each) is not Manner.FOLLOWED]
    parts = []
    for words, alike in grouped(later, fate).items():
        who = _name(model, alike[0]) if len(alike) == 1 else f"{len(alike):,} processes"
        parts.append(f"{who} {words if len(alike) == 1 else words.replace('was ', 'were ')}")
    return f"After that, {listed(parts)}." if parts else ""


def _outcome(cascade: Cascade) -> str:
    if cascade.is_past:
        return "The job has been launched again since."
    if cascade.went_on:
        return "The run went on without it."
    return "The job has ended." if cascade.ended_the_job else ""


def _advice(first: Ending) -> str:
    if first.out_of_memory:
        return "Find what grows in that process, or give it more memory. Its children count too."
    if _dead_actor(first):
        is_dropped = "all references" in str(first.error)
        return 'Keep its handle, or give it lifetime="detached".' if is_dropped else "Read that actor's log."
    if _is_a_servers(first) and re.search(gpu_memory.OUT_OF_MEMORY, str(first.error)):
        return "Have the trainer free its memory first if they share a GPU, or lower the engine's share."
    if _is_a_servers(first):
        return "The server that it called answered with an error. Read the server's log."
    if manner_of(first) is Manner.LOST_A_PEER:
        return "The other end closed the connection: it ended, or it drops idle ones. Read its log."
    if manner_of(first) is Manner.TIMED_OUT:
        return (
            "See what it waited for at that line. A longer time limit helps only if that was still working."
        )
    if _EXIT_CODE.search(first.error or ""):
        return "This error gives only an exit code. Read the log of the process that exited."
    if first.error is not None:
        return "Fix this error."
    if first.signal not in (None, signal.SIGKILL):
        return (
            "Native code failed. Look at the library that is called at that line, and at that process's log."
        )
    return (
        "If its host's kernel log shows that memory ran out, find what grows in that process. If not, see "
        "who sent the signal."
        if first.signal
        else "The trace does not say why it ended. Read the end of that process's log."
    )


def _culprit(model: TraceModel, cascade: Cascade) -> Culprit:
    if actor := _dead_actor(cascade.first):
        return Culprit(pid=int(actor["pid"]))
    origin = cascade.origin
    process = processes(model).get((origin and origin.writer) or cascade.first.writer or "")
    if process is None:
        return Culprit(host=cascade.first.host, pid=cascade.first.pid)
    ranks = {item.rank for item in open_items(model) if item.writer == process.writer}
    culprit = culprit_process(process, origin.rank if origin else ranks.pop() if len(ranks) == 1 else None)
    if origin is not None:
        culprit.stage, culprit.step = origin.stage, origin.train_step
    return culprit


def _waiting(found: Causes, node: Node) -> list[Work]:
    return [
        work
        for work in found.graph.work
        if work in found.graph.edge_of and node in found.path_from(work).ends
    ]


def _phase_waits(found: Causes, work: Work) -> str:
    if work.item.explained:
        return ""
    how = "" if found.path_from(work).observed else ", probably for it"
    name = wording.capitalised(wording.name_of(work.item))
    return f" {name} has waited in {stage_name(work.item.stage)} for {seconds(work.stood_s)}{how}."


def dead_thread(found: Causes, nodes: list[DeadThread]) -> Cause:
    model = found.graph.model
    node = nodes[0]
    last = node.alike[-1]
    process = processes(model)[last.writer]
    kind, _, title = str(last.thread).partition(" ")
    name = f'the {kind} "{title}" of {wording.described(process)}'
    text = f"{wording.capitalised(name)} {_how(last)}{_place(last)}{_during(node.origin)}."
    if others := sum(len(each.alike) for each in nodes) - 1:
        text += f" So did {count_of(others, 'other')}."
    waiters = _waiting(found, node)
    for work in [work for work in waiters if not work.item.rollout][:1]:
        text += _phase_waits(found, work)
    stack: Stack | None = last.raised.stack if last.raised else None
    culprit = culprit_process(process)
    culprit.stage = node.origin and node.origin.stage
    return Cause(
        code=THREAD_DEAD.name,
        severity="warning" if waiters else "info",
        name=name,
        text=text,
        advice=f"Fix this error. When a {kind} fails, it should end the job or tell those that wait for it.",
        culprits=[culprit],
        stalled_s=max(work.stood_s for work in waiters) if waiters else None,
        since_s=last.at_s,
        certain=all(found.path_from(work).observed for work in waiters),
        verdict="waits for a dead thread",
        stack=stack,
        evidence={"error": last.error, "count": others + 1},
    )
