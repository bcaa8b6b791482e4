"""Modules that make a classifier random: the barrage, learned noise, ensembles and smoothing."""
