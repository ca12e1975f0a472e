"""Starts Python processes by forking one that has imported torch and the like.

A verl job has ten processes, and each takes over ten seconds to import those. Ray, verl and otel_rl_trace are
still imported afresh in each, with that process's own variables.

python verl_forks.py SOCKET               serves until its standard input is closed
python -S verl_forks.py SOCKET ARGS...    does what `python ARGS...` would
"""

import json
import os
import socket
import sys

HEAVY = """torch tensordict torch.distributed.fsdp torchdata.stateful_dataloader transformers.modeling_utils
transformers.processing_utils transformers.models.auto.modeling_auto transformers.models.auto.processing_auto
peft datasets fastapi uvicorn aiohttp hydra"""


def ask(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = json.dumps([arguments, os.getcwd(), dict(os.environ)])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        sys.exit(int(server.recv(16) or 1))


def serve(address):
    """Returns only in a child, with what it was asked to be."""
    import gc
    import importlib
    import select

    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen(64)
    print("listening", flush=True)
    for name in HEAVY.split():
        importlib.import_module(name)
    assert not {"ray", "verl", "otel_rl_trace"} & set(sys.modules)
    gc.freeze()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return supervise(client)
        client.close()
    os._exit(0)


def supervise(client):
    """The child and the process that stands for it end together."""
    import select
    import signal

    request = socket.recv_fds(client, 2**17, 3)
    if (child := os.fork()) == 0:
        client.close()
        return request
    if client in select.select([client, os.pidfd_open(child)], [], [])[0]:
        os.kill(child, signal.SIGKILL)
    else:
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def become(request, streams):
    import runpy
    import site

    arguments, folder, variables = json.loads(request)
    os.setsid()  # Ray kills a worker's whole group
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.orig_argv = [sys.executable, *arguments]
    # As Python's own start would, with these variables.
    for packages in list(sys.path):
        if os.path.exists(os.path.join(packages, "otel_rl_trace.pth")):
            site.addpackage(packages, "otel_rl_trace.pth", None)
    site.execsitecustomize()
    sys.argv = [argument for argument in arguments if argument not in ("-u", "-m")]
    if "-m" in arguments:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[2:]:
        ask(sys.argv[1], sys.argv[2:])
    become(*serve(sys.argv[1])[:2])
