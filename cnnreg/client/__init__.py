"""Clients for `cnnreg serve`."""

from cnnreg.client.asynchronous import AsyncClient
from cnnreg.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
