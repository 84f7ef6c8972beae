"""Anatomical labels, cortical thickness and surfaces of individual scans."""
