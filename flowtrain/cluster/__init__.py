"""Running as a job: signals, Slurm, and joining other processes."""
