"""Running a model without training it: validation, prediction and export."""
