import fcntl
import json
import logging
import os
import signal

import pytest

import otel_rl_trace as rl
from otel_rl_trace.cli import main
from otel_rl_trace.testing import capture
from support.cluster import ray_cluster
from support.common import python
from support.otlp import Receiver

_OUR_VARIABLES = ("OTEL_", "XTUNER_", "MX_REFIT")

# Before any fixture of any scope can start a process that would inherit them.
for _name in [name for name in os.environ if name.startswith((*_OUR_VARIABLES, "RAY_"))]:
    del os.environ[_name]
os.environ["no_proxy"] = "127.0.0.1"
# By default Ray's workers give way to all else, and would starve beside the other tests.
os.environ.update(RAY_worker_niceness="0")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a test would be skipped")


def pytest_sessionstart(session):
    """Tests match whole sentences, so no command wraps them, here or in any process that a test starts."""
    if session.config.pluginmanager.has_plugin("terminalreporter"):
        writer = session.config.get_terminal_writer()
        writer.fullwidth = writer.fullwidth  # pinned, or pytest's own lines would grow too
    os.environ["COLUMNS"] = "2000"


def _jobs_of(item):
    """The names by which a test asks for a real run: its fixtures, and its parameters."""
    parameters = getattr(item, "callspec", None) and item.callspec.params
    return {*item.fixturenames, *(value for value in (parameters or {}).values() if isinstance(value, str))}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "system" and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
        if _jobs_of(item) & getattr(item.module, "THOROUGH_JOBS", set()):
            item.add_marker(pytest.mark.thorough)
    # The longest files are among these, and a process that began one last would finish it alone.
    items.sort(key=lambda item: (item.path.name != "test_watchdog.py", item.path.parent.name != "system"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("not_on_pypi"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _fresh_tracing():
    rl.reset_trace_for_test()
    yield
    rl.reset_trace_for_test()
    for name in [name for name in os.environ if name.startswith(_OUR_VARIABLES)]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit code, and gives what it printed, parsed if it is JSON."""

    def cli(*arguments, code=0, lines=False):
        capsys.readouterr()
        returned = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert returned == code, out + err
        assert code != 2 or len(err.splitlines()) == 1
        if lines:
            return list(map(json.loads, out.splitlines()))
        return json.loads(out) if "--json" in arguments and code != 2 else out + err

    return cli


@pytest.fixture
def captured():
    with capture() as found:
        yield found


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "traces"


@pytest.fixture
def configure(folder):
    def configure(**settings):
        defaults = {"enabled": True, "output_dir": folder, "min_free_mb": 0}
        return rl.configure_trace(rl.TraceConfig(**defaults | settings))

    return configure


@pytest.fixture
def warnings_given(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
def sending(configure, receiver):
    def sending(protocol="http/protobuf", **settings):
        return configure(otlp_endpoint=receiver.endpoints[protocol], otlp_protocol=protocol, **settings)

    return sending


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """The folder of a demo run with the given fault."""

    # Parallel test processes share these, since each takes half a minute.
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if os.getenv("PYTEST_XDIST_WORKER") else shared

    def run(fault):
        folder, done = shared / f"demo-{fault}", shared / f"demo-{fault}.done"
        with done.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.stat().st_size:
                arguments = ["demo", "--steps", 3, "--fault", fault, "--output-dir", folder]
                python("-m", "otel_rl_trace", *arguments, env={"OTEL_RL_TRACE_MIN_FREE_MB": 0})
                lock.write("done")
        return folder

    return run


@pytest.fixture(scope="session")
def cluster():
    with ray_cluster(dashboard=False) as running:
        yield running


@pytest.fixture
def raising():
    """Has a signal's handler raise the given class."""
    before = {}

    def install(number, kind):
        def handler(signum, frame):
            raise kind("time is up")

        before.setdefault(number, signal.signal(number, handler))

    yield install
    for number, handler in before.items():
        signal.signal(number, handler)
