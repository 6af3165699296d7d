"""From a run's record to the settings that replay it on a virtual cluster."""
