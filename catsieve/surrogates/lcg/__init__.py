"""The published local-coordination-graph network, LCG-MPNN."""
