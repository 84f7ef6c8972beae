"""Detection of subgroups, and assignment of new scans to them."""
