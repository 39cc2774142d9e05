"""What goes into choosing each tensor's type: the calibration text, each type's error, and the budget."""
