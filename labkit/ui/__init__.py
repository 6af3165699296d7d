"""The dashboard. `lab` starts runs and decides when to draw; the other modules are its parts."""
