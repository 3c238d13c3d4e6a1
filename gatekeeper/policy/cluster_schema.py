"""What the `kubernetes` preset adds to a configuration. None of it is written in a file, and none is secret."""

from msgspec import Struct


class KubeContext(Struct, frozen=True):
    """Where a credential of type `kubeconfig` is found."""

    files: tuple[str, ...]  # merged as kubectl merges them
    context: str
    server: str  # the URL that the rules were made for
    secret_files: tuple[str, ...] = ()  # those that the context names
    public_files: tuple[str, ...] = ()  # likewise: its certificate and its server's CA
    program: str | None = None  # its exec plugin, with the arguments, as an `exec:` source
    code_paths: tuple[str, ...] = ()  # what else chooses what is run, as would a listed file that is yet to be made


class Cluster(Struct, frozen=True):
    """One context of a sandbox's kubeconfig."""

    context: str
    server: str  # as the sandbox reaches it
    namespace: str
