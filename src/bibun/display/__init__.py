"""What fits and samplers show: progress bars and figures."""
