from tests.support.remote import connect, plain_environment, server, stack  # noqa: F401
