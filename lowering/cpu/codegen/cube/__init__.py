"""Matrix multiplication and convolution, built on one register-blocked micro-kernel."""
