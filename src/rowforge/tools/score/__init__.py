"""Scoring tables with a saved model."""

from rowforge.tools.score.scorer import Scorer

__all__ = ["Scorer"]
