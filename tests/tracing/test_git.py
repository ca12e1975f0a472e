import subprocess

import otel_rl_trace as rl
from support.common import records


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def launch(configure, folder):
    configure(output_dir=folder)
    with rl.trace_step(0), rl.trace_span({"uid": 1}, "generate"):
        pass
    rl.close_trace()
    return folder


def test_compare_names_each_sides_commit_and_whether_it_had_changes(tmp_path, monkeypatch, configure, cli):
    monkeypatch.chdir(tmp_path)
    git("init", "--quiet")
    (tmp_path / "train.py").write_text("a")
    git("add", "train.py")
    git("commit", "--quiet", "--message=first")
    commit = git("rev-parse", "HEAD")
    clean = launch(configure, tmp_path / "a")
    (tmp_path / "train.py").write_text("changed")
    changed = launch(configure, tmp_path / "b")
    answer = cli("compare", clean, changed, "--json")
    assert answer["commits_a"] == [{"commit": commit, "dirty": False}]
    assert answer["commits_b"] == [{"commit": commit, "dirty": True}]
    assert f"B ran commit {commit[:12]} with uncommitted changes." in cli("compare", clean, changed)


def test_there_is_none_before_a_first_commit(tmp_path, monkeypatch, configure, folder):
    monkeypatch.chdir(tmp_path)
    git("init", "--quiet")
    assert "vcs.ref.head.revision" not in records(launch(configure, folder), "resource")[0]["attrs"]
