"""What lives and runs on the devices: the state and the compiled programs."""
