"""Named functions in the workers of a cluster that is already running."""

import textwrap

from support.common import ancestry, tracing_on


def test_ray_workers_of_a_running_cluster_are_traced(cluster, folder, tmp_path, monkeypatch):
    remote = """
        import ray
        from theirs.library import plain

        @ray.remote
        def task(sample):
            return plain(sample)

        @ray.remote
        class Actor:
            async def act(self, sample):
                return await task.remote(sample)
    """
    modules = {"__init__": "", "library": "def plain(sample): return sample['uid']", "remote": remote}
    (tmp_path / "theirs").mkdir()
    for name, code in modules.items():
        (tmp_path / "theirs" / f"{name}.py").write_text(textwrap.dedent(code))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "train.py").write_text(
        "import os, theirs.remote, ray\n"
        "ray.init(runtime_env={'env_vars': {'MINE': 'kept'}})\n"
        "print(ray.get(theirs.remote.Actor.remote().act.remote({'uid': 1})))\n"
        "print(ray.get(ray.remote(lambda: os.environ['MINE']).remote()))"
    )
    functions = "theirs.remote:Actor.act=act,theirs.remote:task=task,theirs.library:plain=plain"
    done = cluster.run(tmp_path / "train.py", env=tracing_on(folder, functions=functions))
    assert done.stdout.split() == ["1", "kept"] and "otel-rl-trace" not in done.stderr
    assert ancestry(folder, "plain") == [["act", "task", "plain"]]
