"""Metrics for `evaluate.py` and the training scripts (docs/evaluation.md).

The ranks share the work, so every rank must make every call.
"""

from .features import Perceptual as Perceptual
from .scorer import Scorer as Scorer
from .scorer import load_features as load_features
from .scorer import load_perceptual as load_perceptual
