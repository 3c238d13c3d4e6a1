"""The test lab.

    sandbox namespaces        host namespace                  world namespace
    (made by gatekeeper)  ->  pytest and the daemons  -veth-  DNS, HTTP, HTTPS and TCP servers

Nothing links these to the machine's own network. `world` has the servers, `daemon` drives the
command, and `sandbox` runs clients inside a real sandbox.
"""
