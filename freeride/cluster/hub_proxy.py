"""A client's child, which calls the hub for it. Its argument is the address of Ray's head.

Each call is a line of JSON on standard input, and each answer a line on standard output.
"""

import json
import os
import sys

from freeride.cluster import driver


def main(head: str) -> None:
    client = driver.take_stdout()
    try:
        connection = driver.Connection(head)
        for line in sys.stdin:
            print(json.dumps({"value": connection.call(*json.loads(line))}), file=client)
    except Exception as error:
        print(json.dumps({"error": driver.summary(error)}), file=client)
    os._exit(0)  # Ray's own shutdown waits for a head that may be gone


if __name__ == "__main__":
    main(sys.argv[1])
