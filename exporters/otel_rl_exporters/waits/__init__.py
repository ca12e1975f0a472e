"""Looks up what an overdue thread or task waits for. Only `ledger.py` runs in the job's threads."""
