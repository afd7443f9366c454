"""Build and cache the plan of a program: its result types, kernels, fused groups, last uses and costs."""
