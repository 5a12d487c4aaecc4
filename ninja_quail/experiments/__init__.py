"""Experiments on scenario parameters: Monte Carlo sweeps, parameter estimation and error bounds."""
