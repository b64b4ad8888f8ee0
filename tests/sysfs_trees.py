"""What sysfs shows of the NICs and GPUs of three kinds of host."""

from anyrdma._util import topology

NVIDIA, MELLANOX, ASPEED = "0x10de", "0x15b3", "0x1a03"
#: The buses of the GPUs of ``two_sockets``. Each switch has two of them, and two NICs.
GPU_BUSES = [0x1B + 0x30 * switch + slot for switch in range(4) for slot in range(2)]


def bus_id(bus, slot=0):
    return f"0000:{bus:02x}:{slot:02x}.0"


def add_device(root, path, node, vendor, kind, name=None):
    folder = root.joinpath("devices", *path)
    folder.mkdir(parents=True)
    for file, value in ("numa_node", node), ("vendor", vendor), ("class", kind):
        (folder / file).write_text(f"{value}\n")
    link(root / "bus/pci/devices" / folder.name, folder)
    if name is not None:
        (own := folder / "infiniband" / name).mkdir(parents=True)
        link(own / "device", folder)
        link(root / "class/infiniband" / name, own)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def add_gpu(root, path, node):
    add_device(root, path, node, NVIDIA, "0x030200")


def add_nic(root, path, node, number):
    add_device(root, path, node, MELLANOX, "0x020700", f"mlx5_{number}")


def two_sockets(root):
    """Eight GPUs and eight NICs under four PCIe switches, two to a socket."""
    for number, gpu in enumerate(GPU_BUSES):
        switch, slot = divmod(number, 2)
        first, node = 0x16 + 0x30 * switch, switch // 2
        above = [f"pci0000:{first:02x}", bus_id(first, 2), bus_id(first + 1)]
        add_gpu(root, [*above, bus_id(first + 2, slot), bus_id(gpu)], node)
        add_nic(root, [*above, bus_id(first + 2, 2 + slot), bus_id(gpu + 2)], node, number)
    add_device(root, ["pci0000:00", bus_id(0, 28), bus_id(2)], 0, ASPEED, "0x030000")


def one_nic(root):
    """A GPU on each socket, and a NIC on the second."""
    for node, gpu in enumerate(GPU_BUSES[::4]):
        add_gpu(root, [f"pci0000:{gpu - 1:02x}", bus_id(gpu - 1), bus_id(gpu)], node)
    add_nic(root, ["pci0000:d7", bus_id(0xD7), bus_id(0xD8)], 1, 0)


def virtual_machine(root):
    """Two GPUs and two NICs, on no node and under no bridge."""
    for number in range(2):
        add_gpu(root, ["pci0000:00", bus_id(GPU_BUSES[number])], -1)
        add_nic(root, ["pci0000:00", bus_id(0, 5 + number)], -1, number)


def install(tree, folder, monkeypatch):
    """Make ``tree`` the host's, and return the names of its NICs."""
    tree(root := folder / "sys")
    monkeypatch.setattr(topology, "SYSFS", root)
    return sorted(each.name for each in (root / "class/infiniband").iterdir())
