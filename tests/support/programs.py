"""Outside programs. A test that needs a missing one is skipped; `make tools` installs them."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from urllib.error import URLError

import pytest

from support.common import ROOT, eventually, free_port

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


def program(name):
    ours = [str(ROOT / ".tools" / folder) for folder in ("conda/bin", "debian/usr/bin")]
    found = shutil.which(name, path=os.pathsep.join([*ours, os.environ["PATH"]]))
    return found or pytest.skip(f"{name} is not installed; run `make tools`")


def environment_python(name):
    if name == os.getenv("NEWEST_FRAMEWORK"):  # set by .ci/newest
        name += "-newest"
    folder = ROOT / ".tools" / name
    if not (folder / ".done").exists():
        pytest.skip(f"the {name} environment is not installed; run `TOOLS=thorough make tools`")
    return str(folder / "bin" / "python")


def installed_version(framework):
    code = f"from importlib.metadata import version; print(version({framework!r}))"
    return subprocess.check_output([environment_python(framework), "-c", code], text=True).strip()


def python_that_has(package):
    """For a framework that is not on PyPI: this Python, or the environment that you put at .tools/PACKAGE."""
    spec = importlib.util.find_spec(package)
    if spec is not None and spec.origin is not None:  # a folder such as tests/xtuner has none
        return sys.executable
    executable = ROOT / ".tools" / package / "bin" / "python"
    return str(executable) if executable.exists() else pytest.skip(f"{package} cannot be imported")


def with_only_loopback():
    """What gives a command a network of its own. torch's store cannot be told to bind to loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    set_up = f'{program("ip")} link set lo up && GLOO_SOCKET_IFNAME=lo exec "$@"'
    return [program("unshare"), "--net", *as_root, "sh", "-c", set_up, "sh"]


def torchrun(executable, ranks):
    """The start of a command that runs a script on so many ranks."""
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    return [*with_only_loopback(), executable, "-m", "torch.distributed.run", *flags]


def fetch(url):
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            return json.load(response)
    except (URLError, ConnectionError):
        return None


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    executable = program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS)
        try:
            yield chromium
        finally:
            chromium.close()


class Jaeger:
    def __init__(self, url, collector):
        self.url, self._collector = url, collector

    def take(self, requests):
        """This Jaeger has no OTLP port, so pass OTLP requests on through OpenTelemetry's Thrift exporter."""
        command = [
            environment_python("jaeger-bridge"),
            ROOT / "tests/support/jaeger_bridge.py",
            self._collector,
        ]
        data = "\n".join(request.SerializeToString().hex() for request in requests)
        subprocess.run(command, input=data, text=True, check=True, stderr=sys.__stderr__)

    def trace(self, trace_id, spans):
        def whole():
            found = fetch(f"{self.url}/api/traces/{trace_id}")
            return found and len(found["data"][0]["spans"]) >= spans and found["data"][0]

        return eventually(whole)


@contextmanager
def jaeger():
    environment_python("jaeger-bridge")
    tcp = ["admin.http", "collector.grpc-server", "collector.http-server", "http-server", "query.grpc-server"]
    listeners = {f"{name}.host-port": free_port() for name in [*tcp, "query.http-server"]}
    for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact"):
        listeners[f"processor.{name}.server-host-port"] = free_port(socket.SOCK_DGRAM)
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in listeners.items()]
    url = f"http://127.0.0.1:{listeners['query.http-server.host-port']}"
    # Jaeger traces itself, to a fixed port that is not ours.
    env = os.environ | {"JAEGER_DISABLED": "true"}
    command = [program("jaeger-all-in-one"), "--collector.queue-size=100000", *flags]
    with running(command, env=env, stderr=subprocess.DEVNULL):
        eventually(lambda: fetch(f"{url}/api/services"))
        yield Jaeger(url, f"http://127.0.0.1:{listeners['collector.http-server.host-port']}/api/traces")


@contextmanager
def otel_tui(folder, *flags):
    """The real Collector's OTLP receiver, under a private tmux. Yields its endpoints and a screen reader."""
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    command = [program("otel-tui"), "--host", "127.0.0.1", "--disable-internal-metrics", *flags]
    command += ["--grpc", str(ports["grpc"]), "--http", str(ports["http/protobuf"])]
    tmux = [program("tmux"), "-S", str(folder / "t"), "-f", "/dev/null"]
    start = [*tmux, "new-session", "-d", "-P", "-F", "#{pane_pid}", "-x", "250", "-y", "60", *command]
    pid = int(subprocess.check_output(start, cwd=folder))

    def listening():
        with socket.socket() as one, socket.socket() as other:
            pairs = zip((one, other), ports.values(), strict=True)
            return all(probe.connect_ex(("127.0.0.1", port)) == 0 for probe, port in pairs)

    try:
        eventually(listening)
        endpoints = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
        yield endpoints, lambda: subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)
    finally:
        os.kill(pid, signal.SIGKILL)  # it ignores a hang-up; tmux ends with it
