"""A real S3 server, SeaweedFS, on loopback, behind a relay that can be cut."""

import json
import os
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from support.common import eventually, free_port
from support.programs import program, running

SECRET = "the-s3cr3t-key"


class Relay(socketserver.ThreadingTCPServer):
    """Once it has passed on `budget` more bytes of requests, it hangs up on everyone until `mend`."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port = port
        self.mend()

    def mend(self):
        self.budget = float("inf")
        self.has_paged = False

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            with suppress(OSError):
                while data := client.recv(4096):
                    self.has_paged |= b"continuation-token=" in data
                    self.budget -= len(data)
                    if self.budget < 0:
                        break
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client):
        with suppress(OSError):
            while data := server.recv(65536):
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


@contextmanager
def s3_server():
    """Yields the relay and the files. Meanwhile the environment leads any client to the bucket `runs`."""
    import fsspec

    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {}
    while len(set(ports.values())) < len(names):
        ports = {name: free_port() for name in names}
    with tempfile.TemporaryDirectory() as folder, Relay(ports["s3.port"]) as relay:
        user = {
            "name": "job",
            "credentials": [{"accessKey": "job", "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = [
            "-ip=127.0.0.1",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
        ]
        flags += ["-dir=.", "-volume.max=100", "-master.volumeSizeLimitMB=64", "-master.peers=none"]
        flags += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        flags += [f"-{name}={port}" for name, port in ports.items()]
        endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
        variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "job",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        with running([program("weed"), "server", *flags], cwd=folder, stderr=subprocess.DEVNULL):
            eventually(lambda: _is_listening(ports["s3.port"]), 90)
            os.environ.update(variables)
            try:
                files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
                files.mkdir("runs")
                yield relay, files
            finally:
                relay.shutdown()
                for name in variables:
                    del os.environ[name]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
