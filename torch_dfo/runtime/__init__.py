"""Runs one step: caches plans, selects a backend and verifies its results."""
