"""Executors that use other processes, the clusters that they run on, and progress bars."""
