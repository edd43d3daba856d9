"""Fixtures of the Ultralytics tests. A process can import Ultralytics only once."""

import copy
import functools
import socket
from unittest import mock

import pytest
import torch

from testing.fixtures.ultralytics_models import build_model, import_ultralytics_offline, make_network


@pytest.fixture(scope="package")
def ultralytics(ultralytics_directory):
    """The trainer would start a thread on every core, which several test processes share."""
    with mock.patch("torch.set_num_threads"), import_ultralytics_offline(ultralytics_directory) as module:
        yield module


@pytest.fixture
def _block_connections(monkeypatch):
    """Fail a test that attempts a connection."""
    attempts, connect = [], socket.socket.connect

    def reject_connection(*args, **kwargs):
        attempts.append(args)
        raise OSError("no network")

    def connect_unix_only(sock, address):  # multiprocessing passes tensors through a Unix socket
        return connect(sock, address) if isinstance(address, str) else reject_connection(address)

    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", connect_unix_only)
    yield
    assert not attempts


@pytest.fixture(scope="package")
def build_network(ultralytics):
    @functools.cache
    def build_cached(name):
        torch.manual_seed(0)
        return make_network(build_model(ultralytics, name))

    return lambda name: copy.deepcopy(build_cached(name))
