"""`skill`."""

from importlib.resources import files


def skill() -> None:
    """Print a skill file for a coding agent, which leads from a symptom to the right command."""
    print(files(__package__).joinpath("SKILL.md").read_text(encoding="utf-8"), end="")
