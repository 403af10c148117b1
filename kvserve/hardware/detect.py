"""The machine that kvserve runs on."""

import os

from kvserve.hardware.host import host_memory, in_container
from kvserve.hardware.machine import Machine
from kvserve.hardware.vendors import VENDORS
from kvserve.hardware.visibility import seen_under


def local_machine() -> Machine:
    total, free = host_memory()
    host = Machine(is_local=True, ram_bytes=total, free_ram_bytes=free, in_container=in_container())
    detected = (vendor.detect(host) for vendor in VENDORS.values() if vendor.detect)
    return seen_under(next((machine for machine in detected if machine != host), host), os.environ)
