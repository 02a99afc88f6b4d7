"""Fits a profile's constants to measurements."""
