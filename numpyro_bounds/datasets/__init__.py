"""Simulated studies whose true dose-response curve is known."""

from .dataset import Dataset
from .designs import NAMES, PAPER, simulate
from .pitfalls import PITFALLS
from .random_studies import FAMILIES, random_study

__all__ = ["FAMILIES", "NAMES", "PAPER", "PITFALLS", "Dataset", "random_study", "simulate"]
