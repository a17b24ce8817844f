"""The HTTP service that agents talk to, for both back ends."""
