"""Usage: converse.py URL. Talks to a WebSocket server that greets and then echoes."""

import sys

from websockets.sync.client import connect

with connect(sys.argv[1]) as server:
    print(server.recv())
    for message in ("short", bytes(range(256)) * 2048):
        server.send(message)
        print(server.recv() == message)
print(server.close_code)
