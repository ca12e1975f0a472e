"""The records of what threads wait for and of how processes ended. docs/file-format.md describes them."""

from msgspec import Struct

from otel_rl_exporters.format.frames import Frame, Raised


class Demand(Struct, omit_defaults=True):
    """What Ray has not scheduled, beside what the cluster has."""

    bundles: list[dict[str, float]]
    total: dict[str, float]  # of the cluster, for the resources that are asked for
    largest: dict[str, float]  # on any one node
    free: dict[str, float]
    nodes: int
    fits: bool  # it would, were the cluster empty
    strategy: str | None = None
    may_grow: bool = False  # an autoscaler manages the nodes


class Slot(Struct, omit_defaults=True):
    """One that has been taken and not given back."""

    holder: int | None = None  # a waiter's id, unless its thread or task has ended
    rollout: str | None = None


class Wait(Struct, omit_defaults=True):
    """What one thread or task stands at."""

    kind: str
    name: str | None = None  # an address, a path, a lock's expression, or a remote function
    timed: bool = False
    writes: bool = False  # it waits for room, and not for data
    pids: list[int] = []  # the processes on this host that could end it
    held: list[Slot] = []  # the threads or tasks that could end it
    slots: int | None = None
    sure: bool = True  # `pids` and `held` are all of them, and no others
    actors: list[str] = []  # Ray's ids of those that owe an answer
    demand: Demand | None = None


class Waiter(Struct, omit_defaults=True):
    """A thread or a task."""

    id: int
    name: str
    since_s: float  # when it came to this stack
    frames: list[Frame]
    spans: list[str] = []  # those that it has open
    wait: Wait | None = None
    asleep: bool = False  # it has not run at all for a while
    is_main: bool = False


class Neighbour(Struct, omit_defaults=True):
    """Another process on this host, as /proc shows it."""

    pid: int
    name: str
    state: str  # working, idle, stopped, dead, or "disk" in a call that no signal can end
    is_ancestor: bool = False
    inert: bool = False
    waits: list[Wait] = []


class Waits(Struct, omit_defaults=True):
    """It holds until the writer's next such record."""

    waiters: list[Waiter] = []
    neighbours: list[Neighbour] = []
    inert: bool = False  # every thread is asleep with no time limit, and all that wait for others are listed
    exiting: bool = False


class Crash(Struct, omit_defaults=True):
    """An exception that nothing caught."""

    error: str
    raised: Raised | None = None
    thread: str | None = None  # the thread or task that it ended, unless it ended the process
    unread: bool = False  # it was found in a task that had ended earlier, and may yet be awaited


class Exit(Struct, omit_defaults=True):
    """How another process on this host ended."""

    pid: int
    name: str | None = None
    code: int | None = None
    signal: int | None = None
    asked: bool = False  # its parent sent the signal
    frames: list[Frame] = []  # where a fatal signal struck
    # `run` has no resource record, and says these itself.
    run: str | None = None
    launch: str | None = None
    host: str | None = None
    is_command: bool = False
    oom_kills: int = 0  # in the cgroup while the command ran
    limit_bytes: int | None = None
