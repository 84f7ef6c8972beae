"""Bayesian-network morphometry (Herskovits et al. 2004; Chen and Herskovits 2005)."""
