"""Generated HTTP/1.1 and HTTP/2 streams, sent from a sandbox through a real daemon to nginx and to an h11 server.

Nothing here imports a lane: it knows only what was sent, what the records say and what the servers saw.
"""
