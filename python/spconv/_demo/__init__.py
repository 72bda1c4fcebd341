"""What `python -m spconv demo` is made of. The benchmarks use its scans and its voxelizer too."""
