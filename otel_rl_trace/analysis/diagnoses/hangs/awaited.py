"""Words for what a thread or a task was seen to wait for."""

from otel_rl_exporters.format.evidence import Wait
from otel_rl_trace.analysis.diagnoses.hangs import wording
from otel_rl_trace.analysis.results.phrases import count_of, joined, listed
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.tables.stacks import process_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.waits import Peer, Strand, recorded_waits

_STATES = {
    "working": "is working",
    "idle": "is alive, and uses no CPU",
    "stopped": "was stopped by a signal or a debugger",
    "dead": "is dead",
    "disk": "is stuck in the kernel, as on a disk or a device that does not answer",
}
_DEEPEST_CHAIN = 3


def stack_of(strand: Strand) -> Stack | None:
    return Stack(tuple(strand.waiter.frames)) if strand.waiter.frames else None


def strand_name(strand: Strand) -> str:
    """Without its process."""
    if strand.waiter.is_main:
        return "the main thread"
    is_thread = strand.waiter.id < 2**32  # a task's id is its address
    return f'the {"thread" if is_thread else "task"} "{strand.waiter.name}"'


def peer_name(peer: Peer) -> str:
    if peer.traced is not None and (peer.traced.actor or peer.traced.title or peer.traced.rank is not None):
        return wording.described(peer.traced)
    return joined(
        " ", f"process {peer.pid[1]}", f"({peer.seen.name})" if peer.seen and peer.seen.name else None
    )


def object_of(model: TraceModel, host: str | None, wait: Wait) -> str:
    """To follow "waits for"."""
    likely = _likeliest(model, host, wait)
    # After a fork many have a pipe open, and few of them use it.
    is_telling = len(likely) == 1 or (likely and wait.kind != "pipe")
    peers = listed([peer_name(peer) for peer in likely], 3) if is_telling else ""
    slots = f"one of the {wait.slots:,} slots" if (wait.slots or 0) > 1 else "the slot"
    return {
        "child": joined(", ", "its child", peers) + ("," if peers else "") + " to end",
        "connection pool": f"a free connection in the pool of {wait.name}",
        "event": wait.name or "an event or a condition",
        "file": f"{'a write to' if wait.writes else 'a read from'} {wait.name}",
        "file lock": joined(", held by ", f"the lock on {wait.name}", peers),
        "lock": joined(" ", "the lock", wait.name) if wait.name else "a lock",
        "pipe": joined(" to ", "room in a full pipe", peers)
        if wait.writes
        else joined(" from ", "data on a pipe", peers),
        "pool": f"{slots} of {wait.name or 'a pool'}",
        "process pool": "a pool of processes",
        "queue": "room in a full queue" if wait.writes else "an item from an empty queue",
        "ray": wait.name or "a Ray call",
        "semaphore": f"{slots} of a semaphore",
        "shared lock": "a lock, an event or a barrier that processes share",
        "socket": joined(", which is ", wait.name or "a socket", peers),
        "thread": "a thread",
    }.get(wait.kind, "")


def silence_of(model: TraceModel, strand: Strand, stood: str) -> str | None:
    """A sentence that opens with who owes the answer. None if the wait is not for another."""
    wait = strand.wait
    recorded = recorded_waits(model)
    if wait is None:
        return None
    peers = _likeliest(model, strand.process.host, wait)
    state = joined(" ", *(state_of(model, peer) for peer in peers[:2]))
    if wait.kind == "socket" and wait.name:
        is_a_guess = not wait.sure and bool(strand.waiter.frames) and strand.waiter.frames[0].user
        verb = "read what it is sent" if wait.writes else "answered"
        return joined(
            " ", f"The peer at {wait.name} has {'probably ' * is_a_guess}not {verb} for {stood}.", state
        )
    if wait.kind == "pipe" and len(peers) == 1:
        what = "read nothing from its pipe, which is full," if wait.writes else "sent nothing on its pipe"
        return f"{wording.capitalised(peer_name(peers[0]))} has {what} for {stood}. {_it(state, peers[0])}"
    if wait.kind == "child" and len(peers) == 1:
        return f"The child {peer_name(peers[0])} has not ended after {stood}. {_it(state, peers[0])}"
    if wait.kind == "file lock" and len(peers) == 1:
        name = wording.capitalised(peer_name(peers[0]))
        return f"{name} has kept the lock on {wait.name} for {stood} or more. {_it(state, peers[0])}"
    if wait.kind == "thread" and (threads := recorded.holders(strand).strands):
        name = wording.capitalised(strand_name(threads[0]))
        return f"{name} has not finished after {stood}: {doing(model, threads[0])}."
    if wait.kind == "ray" and wait.name:
        text = f"{wording.capitalised(wait.name) if wait.name.startswith(('the ', 'a ')) else wait.name}"
        text += f" has not returned for {stood}"
        for actor in recorded.actors(wait)[:1]:
            text += f" from {wording.described(actor)}"
            stack = process_stacks(model).get(actor.writer)
            text += f", which is at {stack.user_frame}" if stack and stack.user_frame else ""
        return f"{text}."
    return None


def doing(model: TraceModel, strand: Strand) -> str:
    """Such as `it waits for a lock, at f (a.py:3)`."""
    what = object_of(model, strand.process.host, strand.wait) if strand.wait else ""
    verb = f"waits for {what}" if what else "sleeps" if strand.waiter.asleep else "is running"
    return f"it {verb}{wording.at(stack_of(strand))}"


def state_of(model: TraceModel, peer: Peer, depth: int = 0) -> str:
    """A sentence on a process, and one on each that it waits for in turn."""
    recorded = recorded_waits(model)
    name = wording.capitalised(peer_name(peer))
    if peer.traced is not None and peer.traced.life == "frozen":
        return f"{name} is frozen: one thread holds its GIL."
    if peer.seen is None:
        return ""
    strands = recorded.by_writer.get(peer.traced.writer, []) if peer.traced else []
    waits = [each.wait for each in strands if each.waiter.asleep and each.wait] or peer.seen.waits
    waits = [wait for wait in waits if wait.name or wait.pids]
    if peer.seen.state != "idle" or len(waits) != 1:
        is_locked = peer.seen.inert and not peer.seen.waits
        return f"{name} {'waits for a lock, in every thread' if is_locked else _STATES[peer.seen.state]}."
    text = f"{name} waits in turn for {object_of(model, peer.pid[0], waits[0])}"
    text += wording.at(stack_of(strands[0])) if strands else ""
    further = _likeliest(model, peer.pid[0], waits[0])
    if len(further) == 1 and further[0].seen is not None and depth < _DEEPEST_CHAIN:
        return joined(" ", f"{text}.", state_of(model, further[0], depth + 1))
    return f"{text}."


def holders_note(model: TraceModel, strand: Strand) -> str:
    """A sentence for a wait that names nobody, or nothing if the stack has said it all."""
    wait = strand.wait
    what = object_of(model, strand.process.host, wait) if wait and wait.kind != "event" else ""
    if wait is not None and wait.kind == "process pool":
        states = [
            peer.seen.state for peer in recorded_waits(model).peers(strand.process.host, wait) if peer.seen
        ]
        what += f", of which {states.count('working'):,} of {count_of(len(states), 'worker')} are busy"
    return f"It waits for {what}." if what else ""


def _likeliest(model: TraceModel, host: str | None, wait: Wait) -> list[Peer]:
    """Without an idle ancestor that has merely handed the pipe on."""
    peers = recorded_waits(model).peers(host, wait)
    others = [peer for peer in peers if not (peer.seen and peer.seen.is_ancestor and not peer.traced)]
    return others or peers


def _it(state: str, peer: Peer) -> str:
    return state.replace(wording.capitalised(peer_name(peer)), "It", 1)
