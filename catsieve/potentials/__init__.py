"""Interatomic potentials: TensorNet, ASE calculators, batched relaxation and geometry optimizers."""
