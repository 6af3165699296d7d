# Defaults for `labkit train --launcher slurm`. Copy this to ~/.config/dask/, and fill in your site's values.
jobqueue:
  slurm:
    cores: 1
    memory: 8 GB
    walltime: "01:00:00"
    # queue: gpu
    # account: your-account
    # job-extra-directives: ["--gres=gpu:1"]
