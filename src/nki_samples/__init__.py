"""NKI kernels for AWS Trainium, and an emulator that runs them anywhere."""
