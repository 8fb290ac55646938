import pytest

from tests.support.gateways import ThreadedGateway, settings_of


@pytest.fixture
def gateway_to(serve):
    gateways = []

    def start(*upstreams, **fields):
        gateways.append(ThreadedGateway(settings_of(*upstreams, **fields)))
        return gateways[-1]

    yield start
    for gateway in gateways:
        gateway.close()
