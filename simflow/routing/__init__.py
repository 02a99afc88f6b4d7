"""Paths over a fabric."""
