"""Classification and regression on adaptive regions."""
