"""Scoring and auditing a classifier."""
