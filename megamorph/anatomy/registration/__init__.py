"""Template construction, registration of segmented scans, and the transforms that result."""
