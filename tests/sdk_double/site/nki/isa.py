"""The double's instructions are the simulator's, and one that the simulator lacks."""

from nki_kernels.sim.api import MODULES

globals().update((k, v) for k, v in vars(MODULES["nki.isa"]).items() if not k.startswith("_"))

instruction_of_the_double = MODULES["nki.isa"].dma_copy
