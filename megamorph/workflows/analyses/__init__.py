"""Analyses that show where brains differ, in which subgroups, and how they change over time."""
