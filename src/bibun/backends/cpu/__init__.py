"""Native code for processors, generated through LLVM."""
