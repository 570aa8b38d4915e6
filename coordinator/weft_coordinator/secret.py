"""Values derived from a job's secret, so that the secret itself is never sent."""

import hmac


def _derive(token: str, purpose: str) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), purpose.encode(), "sha256")


def credential(token: str) -> str:
    """What a caller shows the coordinator."""
    return "Bearer " + _derive(token, "coordinator").hex()


def authority_key(token: str) -> bytes:
    """What signs the certificates of a job that has TLS."""
    return _derive(token, "authority")


def peer_keys(token: str, job: str) -> bytes:
    """What the two ends of a peer connection prove that they know. It differs from job to job."""
    return _derive(token, f"call {job}") + _derive(token, f"answer {job}")
