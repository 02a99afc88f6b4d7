"""A real cluster's cabling: from a list of its parts to a fabric, and what is wrong with it."""
