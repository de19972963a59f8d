"""What a kernel raises when it cannot run. This file imports no compiler."""

from pointgraph.runtime.checks import warn_once


class KernelError(RuntimeError):
    """A kernel did not compile for this device, did not fit it, or did not launch. Its results are unfilled."""

    def warn(self) -> None:
        """Say, once in a process, that the caller goes on without the kernel."""
        warn_once("kernel failure", "slower code takes the place of each kernel that cannot run", self)
