"""Features of registered T1 scans: `registry` declares them, and `extraction` computes them."""
