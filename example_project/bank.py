"""The client of the stand-in bank at EXAMPLE_BANK_URL."""

import json
import os
import urllib.error
import urllib.request
from typing import Any

TOKEN_LIFE = 4
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class TokenExpired(ConnectionError):
    """The bank has refused the call, and done nothing."""


class AccountClosed(Exception):
    """The bank has refused the payout, and will until a person has seen to the account."""


def login() -> str:
    return str(call("login"))


def transfer(token: str, key: str, night: str, payable: dict[str, Any]) -> Any:
    return call("transfer", token=token, key=key, night=night, invoice=payable["invoice"], amount=payable["amount"])


def pay_out(key: str, payout: dict[str, Any]) -> Any:
    return call("pay_out", key=key, merchant=payout["merchant"], amount=str(payout["amount"]))


def call(what: str, **fields: Any) -> Any:
    url = os.environ.get("EXAMPLE_BANK_URL", "http://127.0.0.1:8642")
    try:
        with _direct.open(f"{url}/{what}", json.dumps(fields).encode(), timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise TokenExpired from None
        if error.code == 410:
            raise AccountClosed(f"the account of {fields['merchant']} is closed") from None
        raise
