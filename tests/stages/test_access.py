import pytest

from ray_slots.stages.door import access


@pytest.mark.parametrize(
    ("headers", "is_local"),
    [
        ({}, True),
        ({"Host": "127.0.0.1:8000"}, True),
        ({"Host": "[::1]:8000"}, True),
        ({"Host": "LocalHost."}, True),
        ({"Host": "app.localhost:8000", "Origin": "http://localhost:5173"}, True),
        ({"Origin": "http://localhost:5173", "Sec-Fetch-Site": "cross-site"}, True),
        ({"Sec-Fetch-Site": "none"}, True),
        ({"Host": "rebound.example:8000"}, False),
        ({"Host": "localhost.example"}, False),
        ({"Host": "127.0.0.1.example"}, False),
        ({"Host": "[::1"}, False),
        ({"Host": ""}, False),
        ({"Origin": "https://page.example"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "cross-site"}, False),
    ],
)
def test_a_web_page_from_elsewhere_is_not_local(headers, is_local):
    assert access.is_from_this_machine({k.lower(): v for k, v in headers.items()}) == is_local
