"""The admin port: metrics, probes and the status page."""

from laneway.servers.admin.handler import AdminHandler

__all__ = ["AdminHandler"]
