"""Threats, goals, statistics and argument checks: the pieces that never call a model."""
