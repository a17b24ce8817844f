"""What we ask of the kernel and the C library. No torch."""
