"""Measurement distributions p(z | x, y). Each both samples measurements and evaluates them."""
