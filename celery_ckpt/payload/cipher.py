"""Encrypts with AES-256-GCM, under a new key for each value, so that no nonce is ever repeated."""

import hmac
import os
from collections.abc import Sequence

from celery_ckpt.errors import InvalidSetting, UnreadableValue

_SALT = 24
_NONCE = bytes(12)


class Cipher:
    """The app's encryption keys. The first encrypts, and any of them decrypts."""

    def __init__(self, secrets: Sequence[bytes]) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise InvalidSetting(
                "ckpt_encryption_keys needs celery_ckpt's `crypto` extra. Install it, or run: pip install cryptography"
            ) from None
        self._aes, self._forged = AESGCM, InvalidTag
        self._secrets = {_derive_key(secret, b"id").hex()[:12]: secret for secret in secrets}
        self.key_id = next(iter(self._secrets))

    def encrypt(self, body: bytes, header: bytes) -> bytes:
        """Encrypt a body, and authenticate its header with it."""
        salt = os.urandom(_SALT)
        return salt + self._aes(_derive_key(self._secrets[self.key_id], salt)).encrypt(_NONCE, body, header)

    def decrypt(self, key_id: str, body: bytes, header: bytes) -> bytes:
        """Decrypt a body. Raise `UnreadableValue` if its key is missing, or it or its header was altered."""
        if key_id not in self._secrets:
            raise missing_key(key_id)
        try:
            return self._aes(_derive_key(self._secrets[key_id], body[:_SALT])).decrypt(_NONCE, body[_SALT:], header)
        except self._forged:
            raise UnreadableValue("it was altered after it was encrypted. Restore it.") from None


def missing_key(key_id: str) -> UnreadableValue:
    """Return the error for a value whose key this process lacks."""
    return UnreadableValue(f"it is encrypted with the key {key_id}, which is not in ckpt_encryption_keys. Add it.")


def _derive_key(secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(secret, b"celery_ckpt " + purpose, "sha256")
