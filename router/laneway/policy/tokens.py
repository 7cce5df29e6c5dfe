"""Verifies a caller's JSON Web Token, and compares its claims with a tenant's."""

import time
from typing import Any

from laneway.config.tenants import Claims, Jwt, claim_text
from laneway.core.errors import SetupError, Unauthenticated
from laneway.policy.signing_keys import IssuerKeys, SigningKey, SigningKeys, read_key_set

MAX_TOKEN_CHARS = 16 << 10
#: A token may be dated this far ahead, to allow for clock skew. Its expiry gets no leeway.
CLOCK_SKEW_S = 60

# Messages by the name of PyJWT's exception, whose own messages may quote the token.
_CAUSES = {
    "ExpiredSignatureError": "has expired",
    "ImmatureSignatureError": "is not valid yet",
    "InvalidAlgorithmError": "is signed with an algorithm that its key is not for",
    "InvalidAudienceError": "is for another audience",
    "InvalidIssuerError": "is from another issuer",
    "InvalidSignatureError": "has a wrong signature",
    "MissingRequiredClaimError": "lacks one of the claims iss, aud and exp",
}


class TokenVerifier:
    def __init__(self, settings: Jwt, issuer_keys: IssuerKeys) -> None:
        """Reads `jwks_file`, if set. A bad file disables all tokens, and sets `problem`."""
        self.settings, self.problem = settings, ""
        self._issuer_keys = issuer_keys
        self._from_file: SigningKeys | None = None
        if settings.jwks_file:
            try:
                self._from_file = read_key_set(settings.jwks_file)
            except SetupError as error:
                self._from_file, self.problem = {}, str(error)

    @property
    def keys(self) -> SigningKeys:
        return self._issuer_keys.keys if self._from_file is None else self._from_file

    def verify(self, token: str) -> dict[str, Any]:
        """Returns a token's claims, or raises. The error is `KeysPending` if waiting may help."""
        import jwt

        if len(token) > MAX_TOKEN_CHARS:
            raise Unauthenticated(f"a token may be at most {MAX_TOKEN_CHARS >> 10} KiB")
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
            if unverified["payload"].get("iss") != self.settings.issuer:  # It causes no fetch.
                raise jwt.InvalidIssuerError
            key = self._key(unverified["header"].get("kid", ""))
            claims = jwt.decode(
                token,
                key.public_key,
                key.algorithms,
                {"require": ["iss", "aud", "exp"], "verify_sub": False, "verify_jti": False},
                audience=self.settings.audience,
                issuer=self.settings.issuer,
                leeway=CLOCK_SKEW_S,
            )
            if float(claims["exp"]) <= time.time():
                raise jwt.ExpiredSignatureError
        except (jwt.PyJWTError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
            cause = _CAUSES.get(type(error).__name__, "is not a well-formed JWT")
            raise Unauthenticated(f"the token {cause}") from None
        return claims

    def _key(self, key_id: str) -> SigningKey:
        keys = self.keys
        if not key_id and len(keys) == 1:
            (key_id,) = keys
        if key_id not in keys:
            if self._from_file is None:
                self._issuer_keys.look_again()
            raise Unauthenticated("the token is signed with a key that its issuer does not list")
        return keys[key_id]


def has_claims(found: object, wanted: Claims) -> bool:
    """Whether each wanted claim has one of its values, or is a list that holds one."""
    if not isinstance(found, dict):
        return False
    for name, values in wanted.items():
        claim = found.get(name)
        if isinstance(values, dict):
            is_met = has_claims(claim, values)
        else:
            held = claim if isinstance(claim, list) else [claim]
            is_met = any(isinstance(v, str | int) and claim_text(v) in values for v in held)
        if not is_met:
            return False
    return True
