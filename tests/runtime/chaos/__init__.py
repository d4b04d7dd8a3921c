"""Random agents under random faults and stops, for the property test and the soak."""
