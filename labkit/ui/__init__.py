"""The dashboard: `controls` holds the widgets and what they mean, and `lab` runs and draws."""
