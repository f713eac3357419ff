"""Reads heads and stresses from text tables and workbooks, for all aquifer commands."""
