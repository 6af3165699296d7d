"""From settings to a job, and the live `Run`. The runtime is chosen here, once."""
