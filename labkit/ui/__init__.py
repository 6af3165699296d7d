"""The dashboard: `lab` runs and draws, and the other modules are its panels."""
