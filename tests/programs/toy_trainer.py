import sys
import time

import freeride

device, compute_s, wait_s = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
while True:
    start_s = time.monotonic()
    with freeride.bubble(device):
        time.sleep(wait_s)
    print(start_s, time.monotonic())
    end_s = time.monotonic() + compute_s
    while time.monotonic() < end_s:
        pass
