"""What checkpoint.json holds, in each format that has been released."""
