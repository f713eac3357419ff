"""Evaluates `LowRankCandidates` without writing to the model: from a trace, or by the closure."""
