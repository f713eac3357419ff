"""Turns one closure call into a `Trace`."""
