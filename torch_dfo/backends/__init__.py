"""Evaluates candidates from a trace, or by calling the closure."""
