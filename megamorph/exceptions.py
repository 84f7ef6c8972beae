"""Exceptions for users. Each message names the cause, so the command line prints no traceback."""


class MegamorphError(Exception):
    """A request is invalid, or cannot be carried out on this study or model."""


class ScanError(MegamorphError):
    """One scan cannot be read or processed. Other scans are unaffected."""
