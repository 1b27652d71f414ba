"""`train(cuda_graph=True)`: capture compiled kernels as CUDA graphs, and replay them."""
