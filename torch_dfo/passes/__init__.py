"""Analyses and rewrites of graphs. They depend on structure, and import no backend."""
