"""HTTP: one file for each wire protocol, over the same engine."""
