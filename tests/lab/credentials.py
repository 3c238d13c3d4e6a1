"""One brokered host, for tests of where its credential comes from."""

API = "https://api.forge.test/"


def config(settings):
    return f"""
        credentials:
          forge: {{hosts: [api.forge.test], {settings}}}
        rules: [{{name: api, hosts: [api.forge.test], credential: forge}}]
    """


def sent(world):
    return [request.headers["Authorization"] for request in world.forge.requests]
