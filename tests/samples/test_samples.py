"""Looking for samples runs none of the job's code, and finds no rollout where there is none."""

import collections
import contextvars
import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import pydantic
import pytest

import otel_rl_trace as rl
from otel_rl_trace import samples
from support.common import State


@rl.trace_function("work")
def work(*arguments, returns=None, **keywords):
    return returns


def returning(result):
    return rl.trace_function("work")(lambda *arguments: result)


def nosy(base, touched):
    """An instance of a subclass of `base` that notes everything that is asked of it."""

    def noting(name):
        def method(self, *arguments):
            touched.append(name)
            raise AttributeError(name)

        return method

    names = [
        "__iter__",
        "__len__",
        "__getitem__",
        "__contains__",
        "__getattr__",
        "__bool__",
        "__repr__",
        "get",
    ]
    members = {name: noting(name) for name in names}
    members["__class__"] = property(noting("__class__"))
    kind = type(base)("Nosy", (base,), members)
    return kind.__new__(kind)


@pytest.mark.parametrize(
    "base", [object, Sequence, Mapping, list, tuple, dict, set, collections.UserList, collections.UserDict]
)
def test_an_argument_result_or_attribute_of_an_unknown_type_is_asked_nothing(base, captured):
    touched = []
    value = nosy(base, touched)
    with rl.trace_span(State(), "rollout", data=value):
        assert work(value, [value], keyword=(value,), returns=value) is value
    assert touched == []
    assert captured.stages == ["rollout.start", "work.start", "work.end", "rollout.end"]
    assert rl.trace_stats()["faults"] == 0


def test_a_lazy_sequence_given_as_the_target_is_not_read_and_the_user_is_told(captured, warnings_given):
    class Lazy(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            pytest.fail("it was read")

    with rl.trace_span(Lazy(), "batch"):
        pass
    assert captured.stages == []
    assert "Pass a list of its samples" in warnings_given()[0]


def calls_made_by(function):
    calls = []
    function()  # fills the caches
    gc.disable()  # a collection makes calls of its own
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls)


@pytest.mark.parametrize(
    "item", [{"prompt": "2+2"}, None, 7, "text", SimpleNamespace(a=1), [], [[1] * 100] * 100]
)
def test_the_look_at_a_list_of_other_things_is_the_same_work_at_any_size(item, captured):
    def cost(size):
        items = [item] * size
        return calls_made_by(lambda: (work(items, returns=items), rl.trace_event(items, "named")))

    assert cost(200_000) == cost(100)


class Model(pydantic.BaseModel, extra="allow"):
    pass


class Declared(pydantic.BaseModel):
    uid: int


@dataclass(slots=True)
class Slotted:
    uid: int


class Computed:
    @property
    def uid(self):
        return 1


@pytest.mark.parametrize(
    "argument",
    [
        Model(uid=1),
        Declared(uid=1),
        Slotted(1),
        Computed(),
        SimpleNamespace(rollout_id=1),
        collections.namedtuple("Sample", "uid")(1),
        collections.UserDict(uid=1),
        collections.OrderedDict(uid=1),
        collections.UserList([{"uid": 1}]),
        collections.deque([{"uid": 1}]),
        {"a": {"uid": 1}}.values(),
        [None] * 20 + [{"uid": 1}],
        (list(range(1000)), [[], [{"uid": 1}]]),
    ],
    ids=lambda argument: type(argument).__name__,
)
def test_a_sample_is_found_however_it_keeps_its_uid(argument, captured):
    work(argument)
    assert [event.trace_id for event in captured.events] == ["unknown:1"] * 2


def test_a_proxy_is_read_once_the_user_has_said_that_it_is_the_sample(captured):
    class Proxy:
        def __getattr__(self, name):
            return getattr(State(5), name)

    rl.trace_function("by name")(lambda rollout_state: None)(Proxy())
    rl.trace_event([Proxy()], "given")
    assert [event.uid for event in captured.events] == [5, 5, 5]


@pytest.mark.parametrize("sample", [State(1), {"uid": 1, "task_name": "gsm8k", "status": "init"}])
@pytest.mark.parametrize(
    "record",
    [{"uid": 77}, [{"uid": 77, "status": "banned"}], SimpleNamespace(uid=77), {"uid": 1, "status": "x"}],
)
def test_a_record_that_a_tool_returns_is_no_rollout(sample, record, captured):
    with rl.trace_span(sample, "agent"):
        returning(record)()
    returning(record)(sample)
    rl.trace_function("told", uid=1, task_name="gsm8k", status="init")(lambda: record)()
    assert {(event.trace_id, event.status) for event in captured.events} == {("gsm8k:1", "init")}


def test_a_dict_that_a_tool_takes_is_no_rollout(captured):
    with rl.trace_span(State(1), "agent"):
        work({"uid": 77})
    assert [event.trace_id for event in captured.events] == ["gsm8k:1"] * 4


@pytest.mark.parametrize(
    ("sample", "branch"),
    [
        (State(1), State(2)),
        ({"uid": 1, "task_name": "t"}, {"uid": 2, "task_name": "t"}),
        ({"uid": 1, "prompt": "p"}, {"uid": 2, "prompt": "p", "answer": "a"}),
        (None, {"uid": 2}),
    ],
)
def test_new_samples_that_a_sampler_or_a_branching_rollout_returns_are_rollouts(sample, branch, captured):
    returning([branch])(sample)
    assert [event.stage for event in captured.events if event.uid == 2] == ["work.end"]


@pytest.mark.parametrize(
    "keywords", [{"model_step": 2}, {"producer_future_step": 4}, {"produce_batch_id": "b"}]
)
def test_spans_inside_a_span_are_in_its_batch(keywords, captured):
    sample = State(1)
    with rl.trace_span(sample, "rollout", train_step=3, **keywords):
        with rl.trace_span(sample, "named"), rl.trace_span(None, "inherited"):
            work(sample, returns=sample)
        with rl.use_context(rl.inject_context()):
            rl.trace_event(sample, "remote")
    assert len(captured.events) == 9
    assert len({event.produce_batch_id for event in captured.events}) == 1


def test_spans_started_after_set_are_in_their_parents_new_batch(captured):
    sample = State(1)
    with rl.trace_span(sample, "rollout", train_step=3) as span:
        span.set(model_step=2)
        work(sample)
    batches = {event.produce_batch_id for event in captured.events[1:]}
    assert batches == {"train_step=3/model_step=2/producer_future_step=none"}


def test_session_id_is_read_from_xtuners_samples_alone(captured):
    xtuners = SimpleNamespace(rollout_id=1, seq_staleness=0, session_id=2**100)
    rl.trace_event([xtuners, SimpleNamespace(uid=2, session_id="a user's login")], "seen")
    assert [span.attributes.get("rl.rollout.session_uid") for span in captured.spans] == [str(2**100), None]


def test_a_sample_with_an_alias_joins_that_rollout_and_its_siblings_do_not(captured):
    def in_the_rollout():
        samples.alias.set(samples.Alias(State, 1, "val-1", "held_out"))
        with rl.trace_span({"uid": "val-1", "task_name": "held_out"}, "rollout"):
            work(State(1, None), returns=State(1, None))
            rl.trace_event(State(2, None), "sibling")

    contextvars.copy_context().run(in_the_rollout)
    assert [(span.name, span.attributes["rl.rollout.id"]) for span in captured.spans] == [
        ("work", "held_out:val-1"),
        ("sibling", "unknown:2"),
        ("rollout", "held_out:val-1"),
    ]


def test_a_pydantic_models_fields_extras_and_properties_are_all_read(captured):
    class Plain(pydantic.BaseModel, extra="allow"):
        uid: int

    class Computed(Plain):
        @property
        def status(self):
            return "worked out"

    for sample in (Plain(uid=1, status="extra"), Computed(uid=2), Plain.model_construct(uid=3)):
        rl.trace_event(sample, "x")
    assert [span.attributes.get("rl.rollout.status") for span in captured.spans] == [
        "extra",
        "worked out",
        None,
    ]
