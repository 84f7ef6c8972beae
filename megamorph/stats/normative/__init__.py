"""Normative models: z-scores of individual scans relative to a control population."""
