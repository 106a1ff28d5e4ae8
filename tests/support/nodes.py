"""A cluster on one machine: each node has its own network, host name, /etc/hosts and working folder.

The nodes are Linux namespaces, joined by a bridge in one more. They have no route to anywhere else, and they end
with the processes that hold them. Run as a script, this file enters a node and becomes its torchrun.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

HOLDER = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"]


def why_not():
    """Why this machine cannot make a cluster, or None if it can."""
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"network namespaces need the command `{missing[0]}` (iproute2 and util-linux)"
    probe = "mount --bind /dev/null /etc/hosts && ip link add one type bridge && ip link add two type veth"
    result = subprocess.run([*HOLDER[:-1], probe], capture_output=True, text=True)
    return f"network namespaces are not allowed here: {result.stderr.strip()}" if result.returncode else None


class Cluster:
    """Node n is called node{n}. As on Debian, a node resolves its own name to 127.0.1.1."""

    def __init__(self, jobs, size, name="cluster", resolves=True):
        self.jobs, self.size, self._holders = jobs, size, []
        self.disks = [jobs.cwd / f"{name}{n}" for n in range(size)]
        for _ in range(size + 1):  # the last one is the switch
            self._holders.append(subprocess.Popen(HOLDER, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert self._holders[-1].stdout.readline()  # it is in its namespaces now
        self._run(-1, "ip link add switch type bridge && ip link set switch up")
        for n, disk in enumerate(self.disks):
            disk.mkdir()
            names = [f"{'127.0.1.1' if m == n else self.address(m)} node{m}\n" for m in range(size) if resolves]
            (hosts := jobs.cwd / f"{name}{n}.hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
            self._run(-1, f"ip link add port{n} type veth peer name eth0 netns {self._holders[n].pid}")
            self.plug_in(n)
            self._run(n, f"hostname node{n} && mount --bind {hosts} /etc/hosts && ip link set lo up")
            self._run(n, f"ip address add {self.address(n)}/24 dev eth0 && ip link set eth0 up")

    def _run(self, node, command):
        enter = ["nsenter", f"--target={self._holders[node].pid}", "--net", "--uts", "--mount"]
        subprocess.run([*enter, "sh", "-c", command], check=True)

    def address(self, node):
        return f"198.18.0.{node + 1}"

    def unplug(self, node):
        """Packets to and from the node vanish, with no error on either side."""
        self._run(-1, f"ip link set port{node} nomaster")

    def plug_in(self, node):
        self._run(-1, f"ip link set port{node} master switch up")

    def torchrun(self, node, *arguments, disk=None, env=None):
        place = [self._holders[node].pid, self.disks[node if disk is None else disk]]
        return self.jobs.start(__file__, place, *arguments, env=env)

    def start(self, *arguments, ranks=1):
        """The manual's command for a fixed number of nodes, on each of them."""
        options = f"--nnodes={self.size} --master_addr=node0 --nproc_per_node={ranks}"
        return [self.torchrun(n, options, f"--node_rank={n}", *arguments) for n in range(self.size)]

    def close(self):
        for holder in self._holders:
            holder.communicate()


if __name__ == "__main__":
    from torch.distributed.run import main

    _, holder, disk, *arguments = sys.argv
    for kind in ("net", "uts", "mnt"):
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY), 0) == 0
    os.chdir(disk)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    if arguments[0] == "python":  # with no launcher
        os.execv(sys.executable, [sys.executable, *arguments[1:]])
    main(arguments)
