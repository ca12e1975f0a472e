"""Who is at the other end of a pipe, also on a machine too busy to say so at once."""

import os
import subprocess

import pytest

from otel_rl_exporters.waits import descriptors
from otel_rl_exporters.waits.channels import Channels
from support.programs import running


@pytest.fixture
def busy_machine(monkeypatch):
    """Each turn is over after one descriptor."""
    monkeypatch.setattr(descriptors, "_TURN_S", 0)
    monkeypatch.setattr(descriptors, "_MAX_CPU_S", 60)


def look(channels, *children):
    waits = [channels.of_descriptor(os.getpid(), child.stdout.fileno(), False) for child in children]
    channels.end_look()
    return [(wait.pids, wait.sure) for wait in waits]


def once_sure(channels, *children):
    answers = (look(channels, *children) for _ in range(100_000))
    return next(each for each in answers if all(sure for _, sure in each))


def test_a_scan_that_is_cut_short_goes_on_in_the_next_look(busy_machine):
    channels = Channels()
    with running(["sleep", "60"], stdout=subprocess.PIPE) as child:
        assert not look(channels, child)[0][1]
        assert once_sure(channels, child) == [([child.pid], True)]
        assert not channels.is_scanning


def test_a_pipe_that_is_younger_than_the_scan_is_found_too(busy_machine):
    channels = Channels()
    with running(["sleep", "60"], stdout=subprocess.PIPE) as first:
        look(channels, first)
        with running(["sleep", "60"], stdout=subprocess.PIPE) as second:
            assert once_sure(channels, first, second) == [([first.pid], True), ([second.pid], True)]


def test_a_scan_that_costs_too_much_is_given_up_and_not_repeated(busy_machine, monkeypatch):
    monkeypatch.setattr(descriptors, "_MAX_CPU_S", 1e-9)
    channels = Channels()
    with running(["sleep", "60"], stdout=subprocess.PIPE) as child:
        assert not look(channels, child)[0][1] and not channels.is_scanning
        monkeypatch.setattr(descriptors, "_descriptors", lambda: pytest.fail("it scanned again"))
        assert not look(channels, child)[0][1]
