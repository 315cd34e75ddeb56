"""NeuronCores as a device dimension: the mesh, who does what, running it, and merging."""
