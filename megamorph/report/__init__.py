"""The HTML reports of a study and of one participant, and their figures."""
