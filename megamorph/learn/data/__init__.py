"""Inputs of a model: feature sources, targets, training sets and prediction tasks."""
