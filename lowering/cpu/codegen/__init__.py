"""From a Pallas kernel to LLVM vector code."""
