"""The client, and the checks on a submission."""

from freeride.client.api import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
