"""Replays a step's rollouts: `tasks` says what follows what, `pools` finds the limits, `simulation` runs it."""
