"""The parts of the CuTe matmul that Hopper and Blackwell share: loaders, schedulers, split-K and stores."""
