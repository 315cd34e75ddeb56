"""What a kernel that breaks a rule of the hardware raises."""


class _Finding(Exception):
    def __init__(self, message: str = "", rule: str = "") -> None:
        super().__init__(f"{message} [{rule}]" if rule else message)
        self.rule = rule
        """The name of the rule that was broken, as `nk.rules` takes it."""


class KernelError(_Finding, RuntimeError):
    """The compiler would refuse the kernel, or its result on a chip would surely be wrong."""


class KernelWarning(_Finding, UserWarning):
    """The kernel does something that is reported to be unsafe or slow on a chip."""
