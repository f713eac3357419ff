"""Simulates heads from stresses alone: weather, pumping, river stage and the like."""
