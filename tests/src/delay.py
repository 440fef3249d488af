"""Makes the TUN devices `near` and `far`, and holds each packet between them for $1 milliseconds."""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def make(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def relay(near: int, far: int, delay: float) -> None:
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        for device in select.select([near, far], [], [], wait)[0]:
            due, other = time.monotonic() + delay, near + far - device
            try:
                for _ in range(64):
                    held.append((due, other, os.read(device, 9000)))
            except BlockingIOError:
                pass
        now = time.monotonic()
        while held and held[0][0] <= now:
            try:
                os.write(*held.popleft()[1:])
            except OSError:
                pass  # The device is not up yet.


devices = make("near"), make("far")
print("up", flush=True)
relay(*devices, float(sys.argv[1]) / 1000)
