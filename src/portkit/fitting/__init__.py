"""Does the work that needs calibration data: the imatrix, each tensor's sensitivity, and the --fit search."""
