"""What the DFT codes share: each is an executable that relaxes a structure in a job directory."""
