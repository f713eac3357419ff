"""Policies for Gymnasium environments, trained on returns alone."""
