# catsieve with Quantum ESPRESSO and an MPI build of GPAW, for a cluster on which you have no root.
# In this directory: micromamba create --file environment.yml (or conda env create --file environment.yml)
# Take out the codes that your site has built: its own builds know its network and its srun.
name: catsieve
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - qe
  - sssp                   # pseudopotentials, in $CONDA_PREFIX/share/sssp/efficiency
  - gpaw=*=*mpi_openmpi*
  - pytorch-cpu>=2.14      # pip's would bring gigabytes of CUDA
  - pip
  - pip:
      - .
