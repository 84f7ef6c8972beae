"""Multi-atlas label fusion from a user's own labelled scans."""
