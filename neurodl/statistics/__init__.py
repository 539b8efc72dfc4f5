"""Statistics on plain arrays: binomial confidence bounds, calibration models and classification metrics."""
