"""Links that the kernel limits: two network namespaces, joined by veth pairs under `tc tbf`.

The namespaces have no names and hold all of the interfaces. So nothing of the machine's is touched, and all of it
goes with the last process in them.
"""

import contextlib
import ctypes
import os
import subprocess

NAMESPACE_VARIABLE = "LINK_NAMESPACE"  # for a rank: the file of the namespace that it is to enter
INTERFACES = ("link0", "link1")  # the trainer's, and a second one
CLONE_NEWNET = 0x40000000


class NotAllowed(Exception):
    pass


class Network(contextlib.ExitStack):
    """The last rank is on the far side, and all others are on the near side."""

    def __init__(self) -> None:
        super().__init__()
        try:
            self._near, self._far = self._new_namespace(), self._new_namespace()
            for subnet, name in enumerate(INTERFACES):
                _run(self._near, f"ip link add {name} type veth peer name {name} netns {self._far}")
                for host, side in enumerate((self._near, self._far), 1):
                    _run(side, f"ip address add 10.0.{subnet}.{host}/24 dev {name}")
                    _run(side, f"ip link set {name} up")
            self.limit(1000, 1000)  # a kernel with no tbf is to fail here
            self.limit(None, None)
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NotAllowed((getattr(error, "stderr", None) or str(error)).strip()) from None

    def _new_namespace(self) -> int:
        """The id of the process that holds it, until this one closes its input or ends."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], text=True, **pipes))
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read())
        _run(holder.pid, "ip link set lo up")
        return holder.pid

    def variables(self, ranks: int) -> list[dict[str, str]]:
        interface = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), INTERFACES[0])
        sides = [self._near] * (ranks - 1) + [self._far]
        return [interface | {NAMESPACE_VARIABLE: f"/proc/{side}/ns/net"} for side in sides]

    def limit(self, forward_mbps: int | None, backward_mbps: int | None) -> None:
        """None is no limit."""
        for side, mbps in ((self._near, forward_mbps), (self._far, backward_mbps)):
            queue = f"tbf rate {mbps}mbit burst 64kb latency 50ms" if mbps else "pfifo"
            for name in INTERFACES:
                _run(side, f"tc qdisc replace dev {name} root {queue}")

    def set_cut(self, name: str, is_cut: bool) -> None:
        _run(self._far, f"ip link set {name} {'down' if is_cut else 'up'}")


def _run(holder: int, command: str) -> None:
    subprocess.run(
        ["nsenter", f"--target={holder}", "--net", *command.split()], check=True, capture_output=True, text=True
    )


def enter_namespace() -> None:
    """Call it before the process starts a thread."""
    if path := os.environ.get(NAMESPACE_VARIABLE):
        with open(path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {path}")
