import re

from support.common import ROOT, ancestry, lines, python, script

EXAMPLES = ROOT / "examples"
NO_FLOOR = {"OTEL_RL_TRACE_MIN_FREE_MB": "0"}


def test_local_jsonl(folder):
    for _ in range(2):
        assert "generate: 8 spans" in python(EXAMPLES / "local_jsonl.py", folder, env=NO_FLOOR).stdout


def test_otlp(receiver):
    said = python(EXAMPLES / "otlp.py", env={"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}).stdout
    assert [span.name for span in receiver.spans] == ["queued", "generate", "rollout"]
    assert receiver.spans[0].trace in said


def test_refit(folder):
    said = python(EXAMPLES / "refit.py", folder, env=NO_FLOOR).stdout
    assert "waited for rank 1" in said and "in wire_transfer" in said


def test_ray_job(cluster, folder):
    cluster.run(EXAMPLES / "ray_job.py", folder, env=NO_FLOOR)
    assert ancestry(folder, "engine.generate") == [["generate_group", "agent.run", "engine.generate"]] * 4
    assert len({line["otel"]["writer"] for line in lines(folder)}) == 3


def test_the_first_example_of_the_api_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    script(code, cwd=tmp_path, env=NO_FLOOR)
    assert ancestry(tmp_path / "traces", "generate") == [["rollout", "generate"]]


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
