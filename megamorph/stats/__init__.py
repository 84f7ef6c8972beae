"""Statistical analyses of feature maps: GLM, regional patterns, Bayesian networks, clustering and normative models."""
