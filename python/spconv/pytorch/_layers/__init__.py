"""What the layers share: windows, norms and checkpoint layouts."""
