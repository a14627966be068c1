"""The gates that a release must pass. A new gate is one file here."""
