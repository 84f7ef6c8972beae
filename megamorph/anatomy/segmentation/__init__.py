"""Tissue segmentation of a T1-weighted scan. The entry point is `tissue_maps.segment_scan`."""
