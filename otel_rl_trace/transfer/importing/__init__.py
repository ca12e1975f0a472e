"""Turns what other programs have already logged into trace files."""
