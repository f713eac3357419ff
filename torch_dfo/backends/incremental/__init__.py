"""Evaluates single-weight trials from cached activations."""
