"""The scores that `evaluate.py` and the training scripts share. Every rank calls everything (docs/evaluation.md)."""

from .features import Perceptual
from .networks import load_perceptual
from .scorer import Scorer

__all__ = ["Perceptual", "Scorer", "load_perceptual"]
