"""From a model to its state on the devices and the compiled step that updates it."""
