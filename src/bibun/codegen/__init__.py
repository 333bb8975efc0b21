"""What the back ends that generate code share: the IR builder, vector math, and LLVM with its cache."""
