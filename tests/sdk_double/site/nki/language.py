"""The double's language is the simulator's."""

from nki_kernels.sim.api import MODULES

globals().update((k, v) for k, v in vars(MODULES["nki.language"]).items() if not k.startswith("_"))
