"""The compiled step's use of torch's private and experimental interfaces.

Dynamo traces Python to a graph, and guards the Python values that the code read. Inductor compiles
a graph to kernels. They are used separately here, so that the backward pass and the optimizer
update can be added to the graph in between.
"""
