"""Groundwater: a model that simulates heads from stresses, and the random-walk paper's study."""

from torch_dfo.studies.aquifer.simulation.fitting import fit_model
from torch_dfo.studies.aquifer.simulation.model import AquiferModel
from torch_dfo.studies.aquifer.simulation.scenarios import simulate_heads

__all__ = ["AquiferModel", "fit_model", "simulate_heads"]
