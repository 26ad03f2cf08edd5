"""The backend for Quantum ESPRESSO's pw.x."""
