"""What /proc says of a process."""

import re
from pathlib import Path


def peak_memory(pid) -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
