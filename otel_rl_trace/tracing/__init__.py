"""Spans for rollouts and steps, and the per-process runtime that records them."""
