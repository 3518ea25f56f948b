"""The real router on a virtual clock, with downloads, machines and engines that are made up."""
