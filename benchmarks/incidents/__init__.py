"""Real jobs, each with a planted fault or with none, and the score of our diagnoses on them.

    python -m benchmarks.incidents --seeds 1 2 3

Every module in this folder is searched for functions marked `@fault` or `@healthy`. See `incident.py`.
"""
