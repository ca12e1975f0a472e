"""A watcher in the test's own process, which looks when it is told to."""

import urllib.request
from contextlib import closing, contextmanager

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from otel_rl_trace.watch.options import Options
from otel_rl_trace.watch.watcher import Watcher


@contextmanager
def watching(folder, **options):
    shown, told = [], []
    with closing(
        Watcher(Options(location=str(folder), **options), shown.append, told.append, str)
    ) as watcher:
        watcher.shown = shown
        watcher.told = told
        yield watcher


def samples(watcher):
    url = watcher.told[0].split()[-1]
    request = urllib.request.Request(url, headers={"Accept": "application/openmetrics-text; version=1.0.0"})
    with urllib.request.urlopen(request) as response:
        text = response.read().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(found, name):
    """By the value of its first label."""
    return {next(iter(each.labels.values()), None): each.value for each in found if each.name == name}


def hung_run(script, task="t"):
    """Forty rollouts of 2 s, and one that has been in its tool for minutes. Returns what ends it."""
    process = script.process()
    for uid in range(40):
        process.span("tool", uid, uid + 2, uid=uid, task=task)
    process.span("tool", 100, 900, uid=99, task=task)
    end = process.lines.pop()
    script.write()

    def release():
        end.otel.writer = process.id
        process.lines = [end]
        process.write()

    return release
