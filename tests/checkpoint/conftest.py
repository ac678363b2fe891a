from tests.support.mock_hub import fake_hub  # noqa: F401
from tests.support.tuned import base, checkpoints  # noqa: F401
