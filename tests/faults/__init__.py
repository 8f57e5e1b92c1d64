"""Faults and strangers."""
