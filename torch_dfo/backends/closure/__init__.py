"""Evaluates candidates by calling the closure."""
