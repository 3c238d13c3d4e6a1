"""An egress firewall for AI-agent sandboxes."""

__version__ = "0.1.0"
