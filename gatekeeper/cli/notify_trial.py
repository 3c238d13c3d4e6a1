"""Trying a channel from the command's own process, with no daemon."""

import asyncio
import socket

from gatekeeper import trust
from gatekeeper.chat.client import Client
from gatekeeper.chat.post import Post
from gatekeeper.config import schema
from gatekeeper.ipc import messages
from gatekeeper.lanes.roots import Roots
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.compiled import Policy
from gatekeeper.sources import files
from gatekeeper.supervisor.secrets import CHAT_SECTIONS, Secrets


def trial(config: schema.Config, message: messages.TestChannel) -> messages.Delivery:
    secrets = Secrets(config)

    async def read_secret(key: schema.SourceKey) -> bytes:
        return files.read_from((await secrets.open(CHAT_SECTIONS, messages.OpenSecret(key))).file)

    async def open_syslog(channel: int) -> Descriptor:
        return secrets.open_syslog(channel)

    async def send() -> messages.Delivery:
        client = Client(Policy(config), Roots(trust.roots(config.upstream.ca_files)), read_secret, open_syslog)
        try:
            return await Post(config, socket.gethostname(), client, read_secret).test(message)
        finally:
            await client.close()

    return asyncio.run(send())
