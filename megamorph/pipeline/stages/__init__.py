"""The stages of a study. Each does only the work that is missing or stale."""
