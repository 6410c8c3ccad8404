"""Where arrays lie on the devices, and how a step is spread over devices and processes."""
