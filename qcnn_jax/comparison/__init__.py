"""Comparisons of variants over seeds."""
