"""What a kernel that breaks a rule of the hardware raises."""


class KernelError(RuntimeError):
    """The compiler would refuse the kernel, or its result on a chip would surely be wrong."""


class KernelWarning(UserWarning):
    """The kernel does something that is reported to be unsafe or slow on a chip."""
